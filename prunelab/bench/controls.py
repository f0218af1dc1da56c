"""The dense model, only quantised: what a pruned file must beat to be worth it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from prunelab.bench.contender import Contender
from prunelab.core.errors import InputError
from prunelab.core.grids import GROUP
from prunelab.core.notes import note, unreported
from prunelab.core.progress import say
from prunelab.export.loading import open_network
from prunelab.export.saving import save
from prunelab.export.to_gguf import check_gguf, write_gguf
from prunelab.export.writing import is_pretrained
from prunelab.models.scope import find_scope
from prunelab.stages.one_shot import prune
from prunelab.stages.quantize import Quantize


def can_be_gguf(network: nn.Module, tokenizer: Any) -> bool:
    try:
        check_gguf(network, tokenizer)
    except InputError:
        return False
    return True


def make_controls(dense: Contender, network: nn.Module, tokenizer: Any, as_gguf: bool, folder: Path) -> list[Contender]:
    """Each weight goes to its nearest level, with no calibration. The files are written into `folder`."""
    if not is_pretrained(network) or not (as_gguf or find_spec("llvmlite")):
        note("There is no control, which needs a Hugging Face model, and llama.cpp or the extra `runtime`")
        return []
    targets = find_scope(network).targets
    left = sum(target.size for target in targets if target.shape[1] % GROUP) / sum(target.size for target in targets)
    if left == 1:
        note(f"There is no control, as no layer's inputs are a multiple of {GROUP}, which quantising needs")
        return []
    remark = f", {left:.0%} left unrounded" if left else ""
    say("Quantising the dense model, as a control.")
    controls = []
    with unreported():
        if as_gguf:
            save(open_network(dense.source, None, None), folder / "dense", tokenizer=tokenizer)
        for name in ("Q8_0", "Q4_0") if as_gguf else ("int8", "int4"):
            path = folder / (f"{name}.gguf" if as_gguf else name)
            if as_gguf:
                write_gguf(folder / "dense", path, name)
            else:
                rounded = open_network(dense.source, None, None)
                prune(rounded, stages=[Quantize(name)])  # type: ignore[arg-type]
                save(rounded, path, "packed", tokenizer=tokenizer)
            controls.append(Contender(f"control: dense {name}{remark}", str(path), is_control=True))
    return controls
