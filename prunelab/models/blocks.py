"""Find a network's stacks of blocks, without knowing the architecture."""

from torch import nn

from prunelab.models.targets import is_matrix_layer

TEACHER_INDEX = "_teacher_index"  # on each block, the place of its twin in the dense copy, whatever shrinking follows


def find_stacks(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost lists of distinct blocks of one class."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        blocks = list(module)
        alike = len({type(block) for block in blocks}) == 1 and len(set(blocks)) == len(blocks)
        callable_blocks = alike and not isinstance(blocks[0], nn.ModuleList | nn.ModuleDict)
        if callable_blocks and all(_holds_layers(block) for block in blocks):
            return [blocks]
    return [stack for child in module.children() for stack in find_stacks(child)]


def _holds_layers(block: nn.Module) -> bool:
    return not is_matrix_layer(block) and any(is_matrix_layer(module) for module in block.modules())


def find_blocks(network: nn.Module) -> list[nn.Module]:
    return [block for stack in find_stacks(network) for block in stack]
