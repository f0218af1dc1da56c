"""Score and time a GGUF file with llama.cpp's own programs."""

import json
import math
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile

import psutil
import torch
from torch import Tensor

from prunelab.bench.contender import GENERATION, MEMORY, PROMPT
from prunelab.core.errors import InputError
from prunelab.runs.result import Figures

SCORER, TIMER = "llama-perplexity", "llama-bench"
_LOG_RANGE = 32  # nats below a row's likeliest token that the reference tells apart
_SPARE_WINDOWS = (1, 16, 256)  # llama.cpp may lose the end of its log on exit, so it is given more to do
_NUMBER = r"\s+(\S+) ±\s+\S+"


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


class Reference:
    """The file that `llama-perplexity --kl-divergence` takes its tokens and the dense model's predictions from."""

    def __init__(self, file: Path, windows: Tensor, vocabulary: int) -> None:
        self._file, self._windows, self._vocabulary = file, windows, vocabulary
        self._row_bytes = row_bytes(vocabulary)
        self._predictions = file.with_suffix(".rows")
        self._predictions.touch()

    def record(self, logits: Iterable[Tensor]) -> None:
        """Of the scored positions, in order and in parts of any size. Without them, only the loss means anything."""
        with self._predictions.open("wb") as stream:
            for part in logits:
                values = part.float().log_softmax(-1).cpu()
                least = values.amax(1, keepdim=True) - _LOG_RANGE
                levels = ((values - least).clamp(min=0) * (65535 / _LOG_RANGE)).round().to(torch.uint16)
                rows = torch.zeros(len(values), self._row_bytes, dtype=torch.uint8)
                rows[:, :8] = torch.cat([torch.full_like(least, _LOG_RANGE / 65535), least], 1).view(torch.uint8)
                rows[:, 8 : 8 + 2 * self._vocabulary] = levels.view(torch.uint8)
                stream.write(rows.numpy().tobytes())

    def score(self, model: Path, options: Sequence[str]) -> tuple[float, float]:
        """The mean loss and the mean KL divergence."""
        count, length = self._windows.shape
        for spare in _SPARE_WINDOWS:
            self._write(torch.cat([self._windows, self._windows[:1].expand(spare, -1)]))
            sizes = ["-c", str(length), "-b", str(length)]
            said, _ = _run(SCORER, model, *options, *sizes, "--kl-divergence", "--kl-divergence-base", str(self._file))
            found = re.search(rf"(?m)^\s*{count}{_NUMBER * 3}", said)
            if found:
                return math.log(float(found[1])), max(0.0, float(found[3]))
        raise InputError(f"{SCORER} gave no figure for {model}: {_last_words(said)}")

    def _write(self, windows: Tensor) -> None:
        count, length = windows.shape
        with self._file.open("wb") as stream, self._predictions.open("rb") as predictions:
            numbers = torch.cat([torch.tensor([length, self._vocabulary, count]), windows.flatten()])
            stream.write(b"_logits_" + numbers.int().numpy().tobytes())
            end = stream.tell() + count * (length // 2 - 1) * self._row_bytes
            shutil.copyfileobj(predictions, stream)
            stream.truncate(end)


def row_bytes(vocabulary: int) -> int:
    """A scale, the least log-probability, and an even number of 16-bit levels."""
    return 8 + 4 * math.ceil(vocabulary / 2)


def engine_options(device: torch.device) -> list[str]:
    return ["-t", str(torch.get_num_threads()), "-ngl", "0" if device.type == "cpu" else "999"]


def time_file(model: Path, prompt: int, new_tokens: int, rounds: int, device: torch.device) -> Figures:
    sizes = ["-p", str(prompt), "-n", str(new_tokens), "-r", str(rounds)]
    with TemporaryDirectory() as folder:
        if "," in str(model.absolute()):  # which would be read as a list of files
            link = Path(folder, model.name.replace(",", "_"))
            link.symlink_to(model.absolute())
            model = link
        said, memory = _run(TIMER, model, *engine_options(device), *sizes, "-o", "jsonl")
    tests = [json.loads(line) for line in said.splitlines() if line.startswith("{")]
    rates = {PROMPT if test["n_prompt"] else GENERATION: float(median(test["samples_ts"])) for test in tests}
    return rates | {MEMORY: memory}


def _run(program: str, model: Path, *options: str) -> tuple[str, int]:
    """What it printed, and the most memory that it had resident."""
    with TemporaryFile() as output, TemporaryFile() as errors:
        command, memory = [program, "-m", str(model.absolute()), *options], 0
        with psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors) as process:
            try:
                while process.poll() is None:
                    with suppress(psutil.Error):
                        memory = max(memory, process.memory_info().rss)
                    time.sleep(0.02)
            except BaseException:
                process.kill()
                raise
        for stream in (output, errors):
            stream.seek(0)
        if process.returncode:
            raise InputError(f"{program} can't run {model}: {_last_words(errors.read().decode(errors='replace'))}")
        return output.read().decode(errors="replace"), memory


def _last_words(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["it said nothing."]
    return next((line for line in lines if "error" in line.lower()), lines[-1])[:300]
