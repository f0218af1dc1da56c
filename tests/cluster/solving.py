"""One layer for ADMM, in a module that a spawned process can import."""

import os
import socket

import torch

from prunelab import ADMM, InputStatistics, Quota, Statistic, WandaPlusPlus
from prunelab.core.distributed import ALONE, Processes
from prunelab.pruning.patterns.shapes import NOfM


def solutions(solvers=ALONE):
    generator = torch.Generator().manual_seed(0)
    weight, rows, gradients = (torch.randn(size, generator=generator) for size in ((7, 12), (64, 12), (64, 7)))
    inputs = InputStatistics(12, Statistic.INPUT_GRAM, weight.device)
    inputs.add(rows)
    inputs.solvers = solvers
    quota = Quota(NOfM(2, 4), weight.numel() // 2, torch.ones_like(weight, dtype=torch.bool))
    return {
        "plain": ADMM().solve(weight, inputs, quota),
        "weighed": ADMM().solve_weighed(weight, inputs, quota, gradients.T @ gradients / 64),
    }


def solve_in_two(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(solutions(Processes(rank, 2)), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


class Rescaled(WandaPlusPlus):
    def refine(self, block):
        gaps = [(block.dense_output(sample) - block.output(sample)).abs().mean() for sample in range(len(block))]
        block.weights[-1].detach().mul_(1 + float(sum(gaps).detach()))
