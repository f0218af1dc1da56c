"""The text of one of prunelab's data modules, with a PrunableModule's tokenizer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor

from prunelab.core.notes import note
from prunelab.data.contents import Contents
from prunelab.pruning.calibration.batches import CalibrationData
from prunelab.pruning.shrinking.vocabulary import CutVocabulary, Text, predicts_tokens
from prunelab.training.loaders import first_batch
from prunelab.training.module import PrunableModule


class ModuleText(Text):
    def __init__(self, trainer: Trainer, module: PrunableModule, contents: Contents, data: CalibrationData) -> None:
        self._trainer, self._module, self._contents, self._data = trainer, module, contents, data

    @property
    def tokenizer(self) -> Any:
        return self._module.tokenizer

    def tokens(self) -> Iterator[Tensor | np.ndarray]:
        """Held-out text isn't counted. Nor is private text, whose words the vocabulary would give away."""
        splits = ["calibration"] if self._module.recipe.privacy else ["calibration", "train", "replay"]
        for split in (split for split in splits if split in self._contents.sources):
            yield from self._contents.tokens_of(split, predicts_tokens(self._module.network))

    def follow(self, cut: CutVocabulary) -> None:
        module = self._module
        if module.recipe.change_dense(cut.apply):
            note("The dense model was given the same vocabulary, so the KL divergence leaves out what that costs")
        module.use_tokenizer(cut.tokenizer)
        self._contents.encode_again(module)
        self._data.forget(first_batch(self._trainer))
