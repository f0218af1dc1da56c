"""prunelab validate and prunelab test: score a run or any model, and write nothing."""

from collections.abc import Sequence

from prunelab.cli.messages import naming_the_stage
from prunelab.cli.subject import Subject
from prunelab.cli.summary import print_scores
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.contents import contents_of
from prunelab.evaluation.scoring import check_fit
from prunelab.evaluation.sentences import Imitation
from prunelab.models.batches import first_samples
from prunelab.runs.result import RunResult


def run(command: str, description: str, args: Sequence[str]) -> None:
    name = args[0] if args and not args[0].startswith("-") else None
    subject = Subject(command, description, name, list(args[1:] if name else args))
    evaluation, module, trainer, split = subject.evaluation, subject.module, subject.trainer, subject.split
    if evaluation.kl_divergence:
        note("evaluate.kl_divergence is left out. `prunelab bench` compares a model with the dense one.")
    if evaluation.suite:
        evaluation.suite.check(module.network, module.tokenizer)
    if subject.data is None:
        return print_scores(subject.name, "each task's own", evaluation.score_tasks(module, trainer), {})
    subject.prepare_data()
    contents = contents_of(subject.data)
    if contents:
        contents.split(split)
    with naming_the_stage(RunResult(stage="evaluate")):
        for batch in first_samples(subject.batches(), 1):
            check_fit(module.store_on(trainer.strategy.root_device), module.task_for(batch), batch)
        figures = evaluation.score(module, subject.batches(), trainer, split)
    if figures is None:
        raise InputError(f"{type(subject.data).__name__} has no {split} data.")
    if split == "test":
        figures |= evaluation.score_datasets(module, subject.data, trainer)
    figures |= evaluation.score_tasks(module, trainer)
    if isinstance(module.task, Imitation) and not module.task.is_first:  # it was compared with itself
        figures = {name: value for name, value in figures.items() if not name.endswith("loss")}
    print_scores(subject.name, split, figures, contents.protocol() if contents else {})
