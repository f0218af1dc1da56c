"""What a run takes of the device, of main memory and of the disk, given the sizes of its parts."""

from dataclasses import dataclass, replace

from prunelab.models.store import Offload


@dataclass(frozen=True)
class Estimate:
    """In bytes. `weights` are as they are held in training, and `dense` as they are before and after.

    Attributes:
        block: The largest block, in fp32.
        outside: The weights outside the blocks.
        calibration: The work on one block, and `stored`, its inputs, which are never on a GPU.
        trial_copy: The copy of the model on which shrinking is tried.
        importance: The moments that Sensitivity and weigh_outputs measure.
        logits: A batch's, with their probabilities and gradients, while those moments are measured.
        scores: What is kept of every weight while pruning, such as the sums of its gradients.
        lessons: The dense model's outputs that pruning.learn stores, which are never on a GPU.
        learning: Its fp32 copy of the weights, and the work of one step.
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
    calibration: int
    stored: int
    trial_copy: int
    importance: int
    logits: int
    scores: int
    lessons: int
    learning: int
    scoring: int
    exported: int
    slack: int
    prunes_in_training: bool
    trains: bool = False
    shards: int = 1
    offload: Offload = "none"

    @property
    def training(self) -> int:
        passing = max(self.gradients + self.activations, self._pruning * self.prunes_in_training)
        held = self.weights + self.masks // self.shards + self.teacher + self.optimizer
        return self.process + held + passing + self.slack

    @property
    def stages(self) -> dict[str, int]:
        """The peak of main memory in each stage but training."""
        if self.offload == "disk":
            pruning = max(self._on_one_block, self.block + self.scoring + self.logits if self.logits else 0)
            working = {"evaluation": self.block + self.scoring, "pruning": pruning, "export": self.scoring}
            return {stage: self.process + size for stage, size in working.items()}
        working = {
            "evaluation": self.scoring,
            "pruning": self._pruning + self.lessons + self.trial_copy,
            **({"learning": self.learning + self.lessons} if self.learning else {}),
            "export": self.exported + self.scoring + self.slack,
        }
        return {stage: self.process + self.dense + self.masks + self.teacher + size for stage, size in working.items()}

    @property
    def outside_training(self) -> int:
        return max(self.stages.values())

    @property
    def on_device(self) -> int:
        """The least that a GPU needs."""
        resident = self.dense + self.masks + self.teacher if self.offload == "none" else self.outside + self.block
        running = resident + max(self.scoring + self.logits, self.learning)
        return max((self.training - self.process) * self.trains, running, self._on_one_block)

    @property
    def beside_a_device(self) -> int:
        """Main memory, when a GPU does the work. After training there, the whole model comes back, unless sharded."""
        if self.offload != "disk":
            return replace(self, learning=0).outside_training
        returning = (self.dense + self.masks) * (self.trains and self.shards == 1)
        return self.process + self.block + self.scoring + returning

    @property
    def peak(self) -> int:
        return max(self.training * self.trains, self.outside_training)

    @property
    def scratch(self) -> int:
        """The disk that is in use only while the run lasts."""
        pruning = self.stored + self.importance + self.scores + self.trial_copy
        passing = max(pruning, self.exported * (self.exported != self.dense))
        passing = max(passing, self.weights * (self.shards > 1 or self.weights < self.dense) * self.shards)
        return (self.dense + self.masks + self.teacher + passing) * (self.offload == "disk")

    @property
    def run_folder(self) -> int:
        """The pruned model is kept to resume from. Its finished blocks are, until that is written."""
        return (
            self.dense
            + self.masks // 8
            + max(self.exported, (self.dense - self.outside + self.importance) * bool(self.stored))
        )

    @property
    def _pruning(self) -> int:
        return max(self.calibration, self.logits) + self.importance + self.scores

    @property
    def _on_one_block(self) -> int:
        return self.block + self.calibration - self.stored
