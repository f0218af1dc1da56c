"""Keep the weights that don't train out of a run's checkpoints, since the pruned model's file has them."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from prunelab.compat.torch import own_part, write_count
from prunelab.core.saved import fingerprint


class FrozenWeights:
    """Knows the file that a network's frozen weights came from, for as long as they are still the same.

    Attributes:
        narrowed: Whether those under LoRA are held in the dtype that the model came in.
    """

    def __init__(self) -> None:
        self.narrowed = False
        self.file: Path | None = None
        self._leaves_out = False
        self._writes: dict[str, int] | None = None

    def follow(self, file: Path | None, leaves_out: bool = False) -> None:
        self.file, self._leaves_out, self._writes = file, leaves_out, None

    def note_start(self, module: nn.Module) -> None:
        self._writes = _writes(module)

    def leave_out(self, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        averaged = "current_model_state" in checkpoint  # Lightning's WeightAveraging reads the weights itself
        if (
            not (self.file and self._leaves_out and self.file.exists())
            or averaged
            or (writes := _writes(module)) != self._writes
        ):
            return
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key not in writes}
        checkpoint["prunelab"]["frozen"] = {"file": str(self.file.absolute()), "fingerprint": fingerprint(self.file)}
        for state in checkpoint.get("callbacks", {}).values():
            if "masks" in state and "records" in state:
                state["masks"] = None


def fill_in(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    saved = checkpoint["state_dict"]
    checkpoint["state_dict"] = module.state_dict() | saved


def _writes(module: nn.Module) -> dict[str, int]:
    weights: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    return {key: write_count(own_part(weight.detach())) for key, weight in weights.items() if not weight.requires_grad}
