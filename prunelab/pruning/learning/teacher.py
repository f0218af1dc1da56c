"""The dense model's outputs, stored compactly so that the model itself needn't stay."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.core.distributed import Tensors
from prunelab.core.precision import Compute
from prunelab.models.batches import call, leading, moved, prediction, real_tokens, without_padding
from prunelab.models.blocks import outputs_of
from prunelab.models.divergence import as_rows, gives_logits, hidden_error, relative_error
from prunelab.pruning.calibration.recording import StopForward

_TOP_CLASSES = 256
_ROWS_AT_ONCE = 256  # of logits, which are as wide as the vocabulary
WATCHED_DEPTHS = (0.25, 0.5, 0.75)


@dataclass
class TeacherOutputs:
    """A batch, and what the dense model made of it."""

    batch: Any
    outputs: list[Tensor]
    hidden: list[Tensor]

    @classmethod
    def of(cls, batch: Any, recorded: Tensors) -> "TeacherOutputs":
        def all_of(kind: str) -> list[Tensor]:
            return [tensor.cpu() for name, tensor in recorded.items() if name.startswith(kind)]

        return cls(batch, all_of("output"), all_of("hidden"))


class Teacher:
    """For a language model, keeps the head's input, from which the logits follow exactly.

    Where the head is pruned or more follows it, the largest logits are kept, and the other classes count as one.
    """

    def __init__(
        self, network: nn.Module, blocks: list[nn.Module], changing: set[nn.Module], like: Any, compute: Compute
    ) -> None:
        self.network, self.compute, self.head = network, compute, None
        self._own_head: Tensor | None = None
        self.blocks = list(dict.fromkeys(blocks[int(depth * (len(blocks) - 1))] for depth in WATCHED_DEPTHS if blocks))
        head, seen = getattr(network, "get_output_embeddings", lambda: None)(), []
        with ExitStack() as hooks, compute.forward():
            if isinstance(head, nn.Linear) and head not in changing:
                hooks.enter_context(head.register_forward_hook(lambda _, args, logits: seen.append(logits.clone())))
            output = call(network, moved(leading(like, 1), compute.device))
        self.classifies = gives_logits(output)
        if isinstance(head, nn.Linear) and len(seen) == 1 and torch.equal(seen[0].float(), prediction(output).float()):
            self.head = head
            self.dense_head = [None if each is None else each.cpu().clone() for each in (head.weight, head.bias)]

    def record(self, batch: Any) -> Tensors:
        rows, hidden = self._run(batch)
        outputs = [rows.half() if self.head is not None and rows.abs().max() < 2**15 else rows]
        if self.head is None and self.classifies:
            outputs = list(rows.float().log_softmax(-1).topk(min(_TOP_CLASSES, rows.shape[1])))
        recorded = {f"output-{place}": each for place, each in enumerate(outputs)}
        return recorded | {f"hidden-{place}": each.bfloat16() for place, each in enumerate(hidden)}

    def loss(self, record: TeacherOutputs, hidden_weight: float) -> Tensor:
        """Has the gradient of the mean KL divergence, or of the relative error for outputs that aren't logits."""
        rows, hidden = self._run(record.batch)
        outputs, dense_hidden = moved((record.outputs, record.hidden), self.compute.device)
        if self.head is not None:
            loss = (rows.float() * self._gradient_before_head(self.head, rows.detach(), outputs[0])).sum()
        else:
            loss = _coarse_divergence(rows, *outputs) if self.classifies else relative_error(rows, outputs[0])
        return loss + hidden_weight * hidden_error(hidden, dense_hidden) if hidden else loss

    @torch.no_grad()
    def _gradient_before_head(self, head: nn.Linear, rows: Tensor, dense_rows: Tensor) -> Tensor:
        """By hand, so that the logits of a whole batch never exist at once."""
        dtype = torch.bfloat16 if self.compute.bf16 else torch.float32
        self.dense_head = [None if each is None else each.to(rows.device, dtype) for each in self.dense_head]
        if self._own_head is None:  # it doesn't train
            self._own_head = head.weight.to(dtype)
        weight, parts = self._own_head, []
        for own, dense in zip(rows.split(_ROWS_AT_ONCE), dense_rows.split(_ROWS_AT_ONCE), strict=True):
            with self.compute.forward():
                gap = functional.linear(own.to(dtype), weight, head.bias).softmax(-1, dtype=dtype)
                gap -= functional.linear(dense.to(dtype), *self.dense_head).softmax(-1, dtype=dtype)
                parts.append(gap @ weight)
        return torch.cat(parts).float() / len(rows)

    def _run(self, batch: Any) -> tuple[Tensor, list[Tensor]]:
        """The head's input or else the prediction, and the watched blocks' outputs, with a row for each token."""
        real, found = real_tokens(batch), []

        def stop(head: nn.Module, args: Any) -> None:
            found.append(args[0])
            raise StopForward

        with outputs_of(self.blocks) as outputs, ExitStack() as hooks, suppress(StopForward), self.compute.forward():
            if self.head is not None:
                hooks.enter_context(self.head.register_forward_pre_hook(stop))
            found.append(prediction(call(self.network, moved(batch, self.compute.device))))
        hidden = [as_rows(output, real) for output in outputs.values()]
        return without_padding(found[0].flatten(0, -2), real) if self.classifies else as_rows(found[0], real), hidden


def _coarse_divergence(logits: Tensor, dense: Tensor, classes: Tensor) -> Tensor:
    """KL(dense ‖ pruned), given the dense log-probabilities of some classes."""
    own = logits.float().log_softmax(-1)
    divergence = (dense.exp() * (dense - own.gather(1, classes))).sum(1)
    if classes.shape[1] < own.shape[1]:
        rest = (1 - dense.exp().sum(1)).clamp(min=0)
        divergence = divergence + torch.xlogy(rest, rest) - rest * own.scatter(1, classes, -torch.inf).logsumexp(1)
    return divergence.mean()
