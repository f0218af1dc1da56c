"""The text that `prune` is given, which is token ids already."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.models.pretrained import OWN_TOKENIZER, load_tokenizer
from prunelab.models.scope import model_to_shrink
from prunelab.pruning.calibration.batches import CalibrationData
from prunelab.pruning.shrinking.vocabulary import CutVocabulary, Text, predicts_tokens, token_tensors, with_ids


class BatchText(Text):
    def __init__(self, network: nn.Module, data: CalibrationData, tokenizer: Any | None) -> None:
        self._network, self._data, self._given = network, data, tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        name = getattr(model_to_shrink(self._network), "name_or_path", None)
        cut = vars(self._network).get(OWN_TOKENIZER)
        if cut is not None and self._given is not None and self._given.get_vocab() != cut.get_vocab():
            raise InputError(
                "The network's vocabulary has been cut, and this tokenizer's hasn't. Leave it out, and encode the "
                "batches with the earlier report's `tokenizer`."
            )
        return self._given or cut or (load_tokenizer(name) if name else None)

    def tokens(self) -> Iterator[Tensor]:
        labels_too = predicts_tokens(model_to_shrink(self._network))
        for batch in self._data.source(None) or ():
            yield from (each.cpu() for each in token_tensors(batch, labels_too))

    def follow(self, cut: CutVocabulary) -> None:
        """The network carries its new tokenizer, for `save`."""
        source, labels_too = self._data.source, predicts_tokens(model_to_shrink(self._network))

        def renumbered(samples: int | None) -> Iterator[Any]:
            return (with_ids(batch, cut.new_ids, labels_too) for batch in source(samples) or ())

        self._data.source = renumbered
        self._data.forget(renumbered(None))
        self.tokenizer = vars(self._network)[OWN_TOKENIZER] = cut.tokenizer
