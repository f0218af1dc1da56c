"""What a run takes of the device, of main memory and of the disk, given the sizes of its parts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from prunelab.models.store import Offload
from prunelab.stages.memory import Memory


@dataclass(frozen=True)
class Estimate:
    """In bytes. `weights` are as they are held in training, and `dense` as they are before and after.

    Attributes:
        block: The largest block, in fp32.
        outside: The weights outside the blocks.
        by_stage: What each stage but training needs, by its title.
        saved_models: How many copies of the model the run keeps to resume from.
        scoring: The work of evaluating, beyond the weights.
        exported: The weights in the export's dtype.
        slack: What training has freed and the allocator keeps.
    """

    process: int
    dense: int
    block: int
    outside: int
    weights: int
    masks: int
    teacher: int
    gradients: int
    optimizer: int
    activations: int
    by_stage: Mapping[str, Memory]
    scoring: int
    exported: int
    slack: int
    pruning_in_training: int
    saved_models: int
    trains: bool = False
    shards: int = 1
    offload: Offload = "none"

    @property
    def most(self) -> Memory:
        """The most that any stage needs of each kind. What is recorded adds up."""
        parts = [asdict(memory) for memory in (Memory(), *self.by_stage.values())]
        most = Memory(**{kind: max(part[kind] for part in parts) for kind in parts[0]})
        return replace(most, recorded=sum(part["recorded"] for part in parts))

    @property
    def training(self) -> int:
        passing = max(self.gradients + self.activations, self.pruning_in_training)
        held = self.weights + self.masks // self.shards + self.teacher + self.optimizer
        return self.process + held + passing + self.slack

    @property
    def stages(self) -> dict[str, int]:
        """The peak of main memory in each stage but training, and in evaluating and exporting."""
        if self.offload == "disk":
            held, evaluation, export = self.process, self.block + self.scoring, self.scoring
            own = {
                title: self.block + max(memory.working, self.scoring + memory.logits if memory.logits else 0)
                for title, memory in self.by_stage.items()
            }
        else:
            held = self.process + self.dense + self.masks + self.teacher
            evaluation, export = self.scoring, self.exported + self.scoring + self.slack
            own = {title: memory.peak + self.most.recorded for title, memory in self.by_stage.items()}
        return {name: held + size for name, size in {"evaluation": evaluation, **own, "export": export}.items()}

    @property
    def outside_training(self) -> int:
        return max(self.stages.values())

    @property
    def on_device(self) -> int:
        """The least that a GPU needs."""
        resident = self.dense + self.masks + self.teacher if self.offload == "none" else self.outside + self.block
        running = resident + max(self.scoring + self.most.logits, self.most.learning)
        return max((self.training - self.process) * self.trains, running, self.block + self.most.working)

    @property
    def beside_a_device(self) -> int:
        """Main memory, when a GPU does the work. After training there, the whole model comes back, unless sharded."""
        if self.offload != "disk":
            off_device = {title: replace(memory, learning=0) for title, memory in self.by_stage.items()}
            return replace(self, by_stage=off_device).outside_training
        returning = (self.dense + self.masks) * (self.trains and self.shards == 1)
        return self.process + self.block + self.scoring + returning

    @property
    def peak(self) -> int:
        return max(self.training * self.trains, self.outside_training)

    @property
    def scratch(self) -> int:
        """The disk that is in use only while the run lasts."""
        pruning = self.most.stored + self.most.importance + self.most.scores + self.most.trial_copy
        passing = max(pruning, self.exported * (self.exported != self.dense))
        passing = max(passing, self.weights * (self.shards > 1 or self.weights < self.dense) * self.shards)
        return (self.dense + self.masks + self.teacher + passing) * (self.offload == "disk")

    @property
    def run_folder(self) -> int:
        """Models are kept to resume from. A stage's finished blocks are, until its model is written."""
        blocks = (self.dense - self.outside + self.most.importance) * bool(self.most.stored)
        return self.saved_models * (self.dense + self.masks // 8) + max(self.exported, blocks)
