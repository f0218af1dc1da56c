"""What `prunelab estimate` would say on a GPU, for models of Llama 2's shapes under the papers' protocol."""

from dataclasses import replace
from itertools import product

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from experiments.runner import print_header, print_row
from prunelab import ADMM, Full, Sensitivity, SparseGPT, Wanda
from prunelab.pruning.settings import PruningOptions
from prunelab.stages.base import Sections
from prunelab.stages.stage_list import StageList
from prunelab.training.budget.estimate import Workload

PROCESS = 700_000_000  # Python and the libraries, as measured on a CPU
MODELS = {
    "7B": LlamaConfig(),
    "70B": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, num_key_value_heads=8
    ),
}
BEST = {"allocation": Sensitivity(), "dense_targets": True, "weigh_outputs": True, "reconstruction": True}
RECIPES = {"Wanda": {"method": Wanda()}, "SparseGPT": {"method": SparseGPT()}, "best": {"method": ADMM(), **BEST}}


def main() -> None:
    print_header("Model", "Recipe", "GPU", "Main memory, cpu", "Main memory, disk", "Disk, disk")
    for (model, config), (recipe, options) in product(MODELS.items(), RECIPES.items()):
        with torch.device("meta"):
            network = LlamaForCausalLM(config).half()
        window = torch.zeros(1, 2048, dtype=torch.long)
        stages = StageList(Sections(PruningOptions(sparsity=0.5, **options)), None)
        estimate = Workload(network, Full(), torch.optim.AdamW, window, window.device, PROCESS, stages).estimate(None)
        cpu, disk = (replace(estimate, offload=offload) for offload in ("cpu", "disk"))
        sizes = (disk.on_device, cpu.beside_a_device, disk.beside_a_device, disk.scratch + disk.run_folder)
        print_row(model, recipe, *(f"{size / 1e9:.1f}" for size in sizes))


if __name__ == "__main__":
    main()
