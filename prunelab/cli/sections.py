"""The config's sections, and the class behind each."""

from prunelab.callbacks.budget import BudgetCallback
from prunelab.callbacks.compression import CompressionCallback
from prunelab.callbacks.lottery import LotteryCallback
from prunelab.callbacks.pruning import PruningSection
from prunelab.callbacks.regrowth import RegrowthCallback
from prunelab.callbacks.schedule import GradualScheduleCallback
from prunelab.callbacks.shrink import ShrinkCallback
from prunelab.pipeline.evaluation import Evaluation
from prunelab.pipeline.export import Export

SECTIONS: dict[str, type] = {"pruning": PruningSection, "evaluate": Evaluation, "export": Export}
POLICY_SECTIONS: dict[str, type] = {
    "schedule": GradualScheduleCallback,
    "lottery": LotteryCallback,
    "regrowth": RegrowthCallback,
}
TRAINING_SECTIONS: dict[str, type] = {"budget": BudgetCallback, "compression": CompressionCallback}
OPTIONAL_SECTIONS: dict[str, type] = {"shrink": ShrinkCallback, **POLICY_SECTIONS, **TRAINING_SECTIONS}
REQUIRED_SECTIONS = ("model", "data", *SECTIONS, "checkpoint", "trainer")
