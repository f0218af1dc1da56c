"""The WikiText-2 protocol that the experiments share, for those that don't go through `prunelab fit`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from prunelab import CausalLM
from prunelab.data.windows import Windows
from prunelab.evaluation.scoring import score
from prunelab.models.store import WeightStore

DISTILGPT2, SMOLLM2, GPT2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of wiki.valid.raw and wiki.test.raw")
    return parser


def download(folder: Path, source: str = "Salesforce/wikitext") -> Path:
    """Write the two files as they were first published. The hub has a row for each line, and blank lines empty."""
    import datasets

    folder.mkdir(parents=True, exist_ok=True)
    for split, name in (("validation", "valid"), ("test", "test")):
        rows = datasets.load_dataset(source, "wikitext-2-raw-v1", split=split)["text"]
        (folder / f"wiki.{name}.raw").write_text("".join(row or " \n" for row in rows), encoding="utf-8")
    return folder


def load_model(name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def calibration_windows(data: Path, model: str, count: int = 32) -> Tensor:
    windows = _windows(data / "wiki.valid.raw", model)
    return torch.stack([windows[index]["input_ids"] for index in windows.evenly_spaced(count)])


def held_out_windows(data: Path, model: str, count: int = 40) -> Tensor:
    windows = _windows(data / "wiki.test.raw", model)
    return torch.stack([windows[index]["input_ids"] for index in range(count)])


def perplexity(network: nn.Module, windows: Tensor) -> float:
    return score(WeightStore(network.float(), torch.device("cpu")), CausalLM(), windows.split(8))["perplexity"]


def _windows(file: Path, model: str) -> Windows:
    tokens = AutoTokenizer.from_pretrained(model)(file.read_text("utf-8"), add_special_tokens=False, verbose=False)
    return Windows(np.array(tokens["input_ids"]), 512)
