"""Score each file on the user's test data, and against the dense model's predictions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.bench import llama_cpp
from prunelab.bench.contender import KL, Contender
from prunelab.bench.half_windows import HalfWindows, as_batches, first_scored
from prunelab.compat.overrides import overridden
from prunelab.core.errors import InputError
from prunelab.core.progress import progress_bar
from prunelab.data.classes import class_numbers
from prunelab.data.contents import contents_of
from prunelab.data.corpus import Corpus
from prunelab.evaluation.causal_lm import CausalLM
from prunelab.evaluation.scoring import check_fit, score
from prunelab.evaluation.sentences import Imitation
from prunelab.export.loading import load
from prunelab.export.to_gguf import gguf_tokens
from prunelab.export.to_onnx import OnnxNetwork
from prunelab.models.batches import moved
from prunelab.models.modes import evaluating, without_cache
from prunelab.models.pieces import token_bytes
from prunelab.models.pretrained import load_tokenizer, setting_of
from prunelab.models.store import WeightStore
from prunelab.runs.result import Figures
from prunelab.training.module import PrunableModule

_REFERENCE_BYTES = 2**29  # of the dense model's predictions on disk at a time


class Scoring:
    """Attributes:
    halves: If llama.cpp scores a file, every model is scored in its way.
    """

    def __init__(
        self,
        dense: PrunableModule,
        data: Any,
        batches: Callable[[], Iterable[Any]],
        device: torch.device,
        has_gguf: bool,
    ) -> None:
        self._dense: Any = dense
        self._data, self._batches, self._device = data, batches, device
        first, contents = next(iter(batches()), None), contents_of(data)
        if first is None:
            raise InputError(f"{type(data).__name__} has no test data.")
        self.task, self.halves = dense.task_for(first), None
        check_fit(dense.store_on(device), self.task, first)
        is_text = isinstance(contents, Corpus) and type(self.task) is CausalLM
        if isinstance(contents, Corpus) and is_text and has_gguf and llama_cpp.is_installed(llama_cpp.SCORER):
            self.halves = HalfWindows.over(contents.scored_tokens("test"), dense.tokenizer, contents.window)

    def score(self, everyone: Sequence[Contender], open_module: Callable[[str], PrunableModule], scratch: Path) -> bool:
        """The first is the dense model. True if all have its vocabulary."""
        by_llama = [each for each in everyone if each.kind == "gguf" and self.halves]
        tokenizers = {each.source: self._tokenizer_of_gguf(each) for each in by_llama}
        for each in (each for each in everyone if each not in by_llama):
            tokenizers[each.source] = self._score_here(each, None if each is everyone[0] else open_module)
        for tokenizer in {id(tokenizers[each.source]): tokenizers[each.source] for each in by_llama}.values():
            self._score_in_llama_cpp(
                [each for each in by_llama if tokenizers[each.source] is tokenizer], tokenizer, scratch
            )
        return all(tokenizer is self._dense.tokenizer for tokenizer in tokenizers.values())

    def _score_here(self, contender: Contender, open_module: Callable[[str], PrunableModule] | None) -> Any:
        """Gives the tokenizer that it took."""
        dense = self._dense
        module = open_module(contender.described_by) if open_module and contender.described_by else dense
        if isinstance(self.task, Imitation):
            if not self.task.suits(module.network):
                raise InputError(
                    f"{contender.name} has other pooling, prompts or sizes than the dense model, so their outputs "
                    "can't be compared. Score it with `prunelab test`."
                )
            module.sentence_task(self.task)
        sizes = {setting_of(each.network, "vocab_size", 0) for each in (module, dense)}
        tokenizer, store = self._same_or(module.tokenizer, is_as_large=len(sizes) == 1), module.store_on(self._device)
        if contender.kind == "onnx":
            store = WeightStore(OnnxNetwork(Path(contender.source), module.network), torch.device("cpu"))
        elif contender.kind == "packed" and contender.engine == "sparse runtime":
            store = WeightStore(load(contender.source, runtime="sparse", device=self._device), self._device)
        is_alike = tokenizer is dense.tokenizer and self._reads_alike(module)
        compared = dense.network if open_module and is_alike and len(sizes) == 1 else None
        task = self.task if tokenizer is dense.tokenizer else module.task or self.task
        bar = partial(progress_bar, f"Scoring {contender.name}", shown=True)
        with self._batches_for(module, tokenizer, is_alike) as batches:
            if module.head_is_random:
                raise InputError(f"{contender.name} has no head for these labels.")
            check_fit(store, task, next(iter(batches)))
            contender.figures |= score(store, task, batches, compared, bar=bar, token_bytes=token_bytes(tokenizer))
        contender.figures |= {} if open_module or task.holds_dense else {KL: 0.0}
        return tokenizer

    def _same_or(self, tokenizer: Any, is_as_large: bool) -> Any:
        """Either may have more tokens: one that is read from a GGUF file names the rows that only pad the embedding."""
        own = self._dense.tokenizer
        if not (hasattr(tokenizer, "get_vocab") and hasattr(own, "get_vocab")):
            return own
        ours, theirs = own.get_vocab().items(), tokenizer.get_vocab().items()
        return own if ours <= theirs or (is_as_large and theirs <= ours) else tokenizer

    def _reads_alike(self, module: PrunableModule) -> bool:
        """Whether it has the dense model's classes, image processor and chat template, as far as the data uses them."""

        def habits(each: Any) -> tuple[Any, ...]:
            processor = each.tokenizer.to_dict() if hasattr(each.tokenizer, "preprocess") else None
            return class_numbers(each), processor, getattr(each.tokenizer, "chat_template", None)

        contents = contents_of(self._data)
        return contents is None or isinstance(contents, Corpus) or habits(module) == habits(self._dense)

    @contextmanager
    def _batches_for(self, module: PrunableModule, tokenizer: Any, is_alike: bool) -> Iterator[Iterable[Any]]:
        contents = contents_of(self._data)
        if self.halves:
            yield as_batches(self.halves.encoded_by(tokenizer).windows(), self._data.batch_size)
        elif is_alike:
            yield _Repeatable(self._batches)
        elif contents is None:
            raise InputError("The models have different vocabularies, which needs one of prunelab's data classes.")
        else:
            (encoded := copy(contents)).encode_again(module)
            with overridden("contents", [(self._data, encoded)]):
                yield _Repeatable(self._batches)

    def _tokenizer_of_gguf(self, contender: Contender) -> Any:
        """transformers takes a while to read one, so the file's tokens are looked at first."""
        own, listed = self._dense.tokenizer, gguf_tokens(Path(contender.source))
        pairs = zip(listed, own.convert_ids_to_tokens(range(len(own))), strict=False)
        is_as_large = len(listed) == self._dense.network.config.vocab_size
        if is_as_large and all(theirs.replace(" ", "▁") == ours.replace(" ", "▁") for theirs, ours in pairs):
            return own
        tokenizer = load_tokenizer(contender.source)
        if tokenizer is None:
            raise InputError(f"{contender.name} has another vocabulary than the dense model, and it can't be read.")
        return tokenizer

    def _score_in_llama_cpp(self, files: list[Contender], tokenizer: Any, scratch: Path) -> None:
        assert self.halves is not None
        windows, compares = self.halves.encoded_by(tokenizer).windows(), tokenizer is self._dense.tokenizer
        size = len(gguf_tokens(Path(files[0].source)))
        totals = torch.zeros(len(files), 2, dtype=torch.float64)
        groups = windows.split(max(1, 2 * _REFERENCE_BYTES // (windows.shape[1] * llama_cpp.row_bytes(size))))
        for group in progress_bar("Scoring in llama.cpp", "part", groups, shown=True):
            reference = llama_cpp.Reference(scratch / "reference", group, size)
            reference.record(self._dense_logits(group) if compares else ())
            options = llama_cpp.engine_options(self._device)
            totals += len(group) * torch.tensor([reference.score(Path(each.source), options) for each in files])
        scored, lengths = windows[:, first_scored(windows) :], token_bytes(tokenizer)
        for each, (loss, divergence) in zip(files, (totals / len(windows)).tolist(), strict=True):
            figures: Figures = {"loss": loss, "perplexity": math.exp(loss), "count": scored.numel()}
            if lengths is not None:
                figures["bits_per_byte"] = loss * scored.numel() / int(lengths[scored].sum()) / math.log(2)
            each.figures |= figures | ({KL: divergence} if compares else {})

    def _dense_logits(self, windows: Tensor) -> Iterator[Tensor]:
        network: nn.Module = self._dense.network
        with evaluating(network), without_cache(network), self._dense.store_on(self._device).whole():
            for batch in as_batches(windows, 1):
                yield from (logits for logits, _ in self.task.predict_in_parts(network, moved(batch, self._device)))


class _Repeatable:
    def __init__(self, batches: Callable[[], Iterable[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches())
