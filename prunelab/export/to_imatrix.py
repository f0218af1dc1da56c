"""llama.cpp's importance matrix, with which `llama-quantize` rounds to the types that prunelab doesn't solve."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.core.errors import required
from prunelab.core.precision import Compute
from prunelab.export.gguf_architectures import architecture_of
from prunelab.models.batches import main_input, sample_count, split_by_tokens
from prunelab.models.blocks import find_blocks
from prunelab.models.modes import calibrating
from prunelab.models.scope import find_scope
from prunelab.models.store import WeightStore
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.segments import walk
from prunelab.pruning.calibration.statistics import Statistic

_BATCH_TOKENS = 1024


def write_imatrix(store: WeightStore, batches: list[Any], file: Path) -> None:
    """For each layer of the blocks, the sum of each input's squares and their count, as `llama-imatrix` has them."""
    gguf = required("gguf", "The format imatrix", "gguf")
    network: Any = store.network
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture_of(network).upper()], len(find_blocks(network)))
    writer = gguf.GGUFWriter(file, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])  # llama-quantize copies this to its file, so it isn't a path
    writer.add_uint32("imatrix.chunk_count", sum(map(sample_count, batches)))
    writer.add_uint32("imatrix.chunk_size", max(main_input(batch).shape[1] for batch in batches))
    batches = list(split_by_tokens(batches, _BATCH_TOKENS))
    segments = walk(store, find_scope(network).targets, batches, Compute(store.device, bf16=False), follow_dense=False)
    with calibrating(network), closing(segments):
        for segment in segments:
            for target, inputs in gather(segment, trace(segment), Statistic.INPUT_NORM):
                name = names.get_name(target.path, try_suffixes=(".weight",))
                writer.add_tensor(f"{name}.in_sum2", inputs.norm.square().cpu().numpy()[None])
                writer.add_tensor(f"{name}.counts", np.full((1, 1), inputs.count, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
