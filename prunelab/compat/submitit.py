"""The keys that submitit takes for Slurm."""

from collections.abc import Mapping
from typing import Any


def slurm_keys() -> set[str]:
    from submitit import SlurmExecutor

    return SlurmExecutor._valid_parameters()


def in_slurms_words(options: Mapping[str, Any]) -> dict[str, Any]:
    """AutoExecutor's keys, such as timeout_min and slurm_partition, as SlurmExecutor's."""
    from submitit import SlurmExecutor

    names: Any = SlurmExecutor._equivalence_dict()
    return {names.get(key, key.removeprefix("slurm_")): value for key, value in options.items()}
