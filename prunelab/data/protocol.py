"""What a run's figures were measured on, as result.json has it."""

from typing import Any, TypedDict


class RunProtocol(TypedDict, total=False):
    data_version: int
    cut_from_train: list[str]
    calibration_counts: list[int]
    calibration_sampling: str
    calibration: dict[str, Any]
    training_samples: int | None
    max_samples: int | None
    data_hashes: dict[str, str]
    streamed: dict[str, str]
    model_revision: str | None
    dtype: str
    tokenizer: str
    cuts_vocabulary: bool
    window: int | None
    stride: int
    bos: bool
    drop_last_window: bool
    tokens: dict[str, int]
    examples: dict[str, int]
    classes: dict[str, int]
    truncated_examples: int
    image_size: int | None
    image_depth: int
    datasets: dict[str, dict[str, Any]]
    tasks: dict[str, dict[str, Any]]
