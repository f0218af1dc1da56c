"""The layers that each stage selects, followed through changes of shape."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from prunelab.core.notes import note
from prunelab.models.batches import call, leading, moved
from prunelab.models.kinds.bare import with_axes_seen
from prunelab.models.modes import calibrating, device_of
from prunelab.models.scope import OPAQUE, UNKNOWN_KIND, Scope, Selection, find_scope, pretrained_models
from prunelab.models.weights import is_ordinary, quantised_layers, refuse_quantised

_LEAST_SHARE_NOTED = 0.01


class Scopes(dict[Selection, Scope]):
    """Each is found on first use. The checks ask for all of them, so patterns mean the first model's names."""

    def __init__(self, network: nn.Module, example: Callable[[], Any | None]) -> None:
        super().__init__()
        self._network, self._example = network, example

    def __missing__(self, selection: Selection) -> Scope:
        return self.find(selection)

    def find(self, selection: Selection) -> Scope:
        """Afresh, in the network as it is now."""
        if not any(selection):
            refuse_quantised(quantised_layers(self._network), ", or name them in pruning.exclude")
        scope = find_scope(self._network, *selection)
        refuse_quantised([each.name for each in scope.targets if not is_ordinary(each.weight)], ", or exclude them")
        self[selection] = self._with_axes(scope)
        return self[selection]

    def union(self, selections: Iterable[Selection]) -> Scope:
        scopes = [self[selection] for selection in selections]
        targets = {target.path: target for scope in scopes for target in scope.targets}
        skipped = {path: reason for scope in scopes for path, reason in scope.skipped.items() if path not in targets}
        return Scope(list(targets.values()), skipped)

    def follow(self, before: dict[str, nn.Module]) -> None:
        """Blocks may have gone and others moved up. `before` has the modules under their earlier names."""
        names = {module: name for name, module in self._network.named_modules()}
        modules = dict(self._network.named_modules(remove_duplicate=False))

        def new_path(path: str) -> str | None:
            owner, _, attribute = path.rpartition(".")
            name = names.get(before[owner])
            return None if name is None else f"{name}.{attribute}".lstrip(".")

        for selection, scope in self.items():
            owners = {target.path.rpartition(".")[0] for target in scope.targets}
            if any(
                before[owner] not in names and modules.get(owner) not in (None, *before.values()) for owner in owners
            ):
                self.find(selection)  # a stage has put new layers in their place
                continue
            targets = [target.after_shrinking(path) for target in scope.targets if (path := new_path(target.path))]
            skipped = {path: reason for old, reason in scope.skipped.items() if (path := new_path(old))}
            self[selection] = Scope(targets, skipped)

    def note_surprises(self, selection: Selection) -> None:
        """What a selection takes or leaves that the user may not expect."""
        scope, models = self[selection], pretrained_models(self._network)
        if len(models) > 1 and not any(selection):
            note(f"The network holds several models ({', '.join(models)}), and all will be pruned. See pruning.exclude")
        for reason, share in scope.left_dense(self._network).items():
            if reason.startswith((UNKNOWN_KIND, OPAQUE)) and share >= _LEAST_SHARE_NOTED:
                paths = (path for path, its_reason in scope.skipped.items() if its_reason == reason)
                advice = "Remove it" if reason == OPAQUE else "Name them in pruning.include"
                note(f"{share:.0%} of the weights in matrices stay dense: {reason}. {advice} to prune them", *paths)

    def _with_axes(self, scope: Scope) -> Scope:
        """Only running a network shows which way it multiplies by a bare parameter."""
        batch = None if all(target.axis_is_known for target in scope.targets) else self._example()
        if batch is None:
            return scope
        with calibrating(self._network):
            run = partial(call, self._network, moved(leading(batch, 1), device_of(self._network)))
            return replace(scope, targets=with_axes_seen(scope.targets, run))
