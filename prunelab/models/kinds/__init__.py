"""Matrices that aren't the plain weight of a linear or convolution layer, each with its own axes and inputs."""

from collections.abc import Mapping

from torch import nn

from prunelab.models.kinds.attention import AttentionInput, AttentionOutput
from prunelab.models.kinds.bare import Bare, Experts, expert_count
from prunelab.models.kinds.parametrised import parametrised_target
from prunelab.models.kinds.recurrent import RECURRENT, RECURRENT_MATRIX, Recurrent
from prunelab.models.targets import Target, is_matrix_layer, is_norm


def target_at(path: str, modules: Mapping[str, nn.Module]) -> Target:
    """The target for a parameter's path. `modules` has all of the network's, by name."""
    owner, _, attribute = path.rpartition(".")
    module, parent = modules[owner], modules[owner.rpartition(".")[0]]
    module = getattr(module, "base_layer", module)  # an adapter may have been put around it
    target = parametrised_target(path, modules)
    if target:
        return target
    if "bias" in attribute or is_norm(module) or getattr(module, attribute).ndim < 2:
        return Target(path, module)
    if isinstance(parent, nn.MultiheadAttention) and module is parent.out_proj:
        return AttentionOutput(path, module, parent)
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("proj_weight"):
        return AttentionInput(path, module)
    if isinstance(module, RECURRENT) and RECURRENT_MATRIX.fullmatch(attribute):
        return Recurrent(path, module)
    if attribute == "weight" and (is_matrix_layer(module) or isinstance(module, nn.Embedding | nn.EmbeddingBag)):
        return Target(path, module)
    if expert_count(module, attribute):
        return Experts.of(path, module)
    return Bare(path, module) if getattr(module, attribute).ndim == 2 else Target(path, module)
