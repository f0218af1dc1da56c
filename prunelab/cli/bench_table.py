"""prunelab bench over any number of files: a table, with each one's quality if there is data."""

import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from prunelab.bench import llama_cpp
from prunelab.bench.contender import BYTES, KL, Contender
from prunelab.bench.controls import can_be_gguf, make_controls
from prunelab.bench.frontier import Frontier
from prunelab.bench.quality import Scoring
from prunelab.bench.speed import USUAL_LENGTH, Workload, input_shapes, measure_speed
from prunelab.cli.subject import Subject
from prunelab.cli.summary import print_columns
from prunelab.core.errors import InputError, printable
from prunelab.core.files import atomic, cache_folder
from prunelab.core.notes import note
from prunelab.core.progress import say
from prunelab.export.examples import is_sequence
from prunelab.export.loading import open_network
from prunelab.export.manifest import read_manifest
from prunelab.export.to_gguf import gguf_context
from prunelab.export.to_onnx import open_onnx
from prunelab.models.pretrained import revision_of, setting_of, trusting
from prunelab.models.sampling import writes_text
from prunelab.runs.origin import find_first_model, inherited_origin, run_of
from prunelab.runs.result import Origin, headline_metrics
from prunelab.study.figures import is_our_picture

_FIGURES = (".png", ".pdf")
_IDLE_FLAGS = ("--evaluate.enabled", "--evaluate.kl_divergence", "--evaluate.continuations", "--evaluate.prompts")


def bench_table(options: Namespace, flags: list[str], description: str, device: torch.device) -> None:
    """`flags` name the test data, as for `prunelab test`."""
    outputs = _outputs(options.output, bool(flags))
    everyone = _distinct(options.models)
    everyone = _with_dense_first(everyone) if flags else everyone
    for each in everyone:
        each.engine = _engine(each)
    if options.dtype and not any(each.engine == "torch" for each in everyone):
        raise InputError("--dtype is for models that run in torch, and none of these does. Leave it out.")
    subject = _subject(everyone, flags, description) if flags else None
    trusts_code = subject is not None and subject.trusts_code
    with trusting(trusts_code):
        workload, unit = _workload(everyone, options, device, trusts_code)
    metrics, method = list[str](), ""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with trusting(trusts_code), TemporaryDirectory(dir=cache_folder()) as scratch:  # /tmp may be small
        if subject:
            may_set_stride = any(flag.startswith(("--evaluate.stride", "--config")) for flag in flags)
            has_stride = may_set_stride and subject.evaluation.stride is not None
            metrics, method = _score(everyone, subject, options.controls, has_stride, workload, Path(scratch))
        for each in everyone:
            say(f"Timing {each.name}.")
            each.figures |= {BYTES: each.weights_bytes()} | measure_speed(each, workload)
    if any(each.kind == "gguf" for each in everyone) and not llama_cpp.is_installed(llama_cpp.TIMER):
        note(f"GGUF files weren't timed, as llama.cpp's {llama_cpp.TIMER} isn't on the PATH")
    size = f"{workload.batch_size}x{workload.length} tokens" if unit == "tokens" else f"{workload.batch_size} examples"
    timing = (
        f"Speeds are medians of {workload.rounds} rounds of {size}, on {device} with {torch.get_num_threads()} threads."
    )
    frontier = Frontier(everyone, metrics, unit, f"{method} {timing}".strip())
    titles, *rows = frontier.cells()
    print_columns(titles, rows)
    print(printable("\n".join([frontier.caption, *frontier.verdicts()])))
    _write(frontier, outputs)


def _outputs(paths: list[Path], has_data: bool) -> list[Path]:
    """With a plot beside the table, if there is one to draw and none is named."""
    for path in paths:
        if path.suffix.lower() not in (".csv", ".md", *_FIGURES) or path.is_dir():
            raise InputError(f"--output is {path}, but it must be a .csv, .md, .png or .pdf file.")
        if path.suffix.lower() in _FIGURES and not has_data:
            raise InputError(f"{path} would plot the files' quality, which needs test data. Add --data.test.")
        if any(parent.is_file() for parent in path.parents):
            raise InputError(f"--output is {path}, but part of that path is a file, not a folder.")
    if not (paths and has_data) or any(path.suffix.lower() in _FIGURES for path in paths):
        return paths
    plot = paths[0].with_suffix(".png")
    if plot.exists() and not is_our_picture(plot):
        raise InputError(f"The plot would replace {plot}. Add a .png or a .pdf file to --output.")
    return [*paths, plot]


def _distinct(names: list[str]) -> list[Contender]:
    """A run and its export are the same file."""
    by_file: dict[Path, Contender] = {}
    for each in map(Contender, names):
        by_file.setdefault(Path(each.source).resolve(), each)
    return list(by_file.values())


def _with_dense_first(everyone: list[Contender]) -> list[Contender]:
    """If the first has been pruned, the model that it came from goes before it."""
    first = everyone[0]
    origin = inherited_origin(first.name)
    dense = origin.get("network") if origin else first.name
    if dense is None or (first.kind == "onnx" and not origin):
        raise InputError(f"Name the dense model first, since the others are compared with it. {first.name} isn't one.")
    named = [each for each in everyone if Path(each.source).resolve() == Path(Contender(dense).source).resolve()]
    if origin and not named:
        _check_unchanged(origin)
    return [*(named or [Contender(dense)]), *(each for each in everyone if each not in named)]


def _check_unchanged(origin: Origin) -> None:
    try:
        name, commit = find_first_model(origin)
        if commit and revision_of(name, None) != commit:
            raise InputError(f"{name} has moved on from {commit}.")
    except InputError as error:
        raise InputError(f"Name the dense model first, as {error}") from error


def _engine(contender: Contender) -> str:
    if contender.kind == "gguf":
        return "llama.cpp"
    manifest = read_manifest(Path(contender.source)) or {}
    has_table = any(stage.get("settings", {}).get("format") == "iq4_nl" for stage in manifest.get("lineage") or ())
    has_runtime = find_spec("llvmlite") and not (manifest.get("additions") or has_table)
    engines = {"onnx": "onnxruntime", "packed": "sparse runtime" if has_runtime else "torch", "torch": "torch"}
    return engines[contender.kind]


def _workload(
    everyone: list[Contender], options: Namespace, device: torch.device, trusts_code: bool
) -> tuple[Workload, str]:
    """Opening every file also refuses a bad one before any is measured."""
    contexts, takers, generates = dict[str, int](), dict[str, str](), False
    for each in everyone:
        if each.kind == "gguf":
            contexts[each.name] = gguf_context(Path(each.source))
            if options.batch_size > 1:
                raise InputError(f"llama.cpp is timed on one text at a time, so {each.name} can't take --batch_size.")
            takers["tokens"], generates = each.name, True
            continue
        model = open_onnx(Path(each.source)) if each.kind == "onnx" else open_network(each.source, None, None, True)
        contexts[each.name] = setting_of(model, "max_position_embeddings", sys.maxsize)
        takers["tokens" if is_sequence(input_shapes([each.source], [model])[0]) else "examples"] = each.name
        generates |= writes_text(model)
    if len(takers) > 1:
        raise InputError(f"{takers['tokens']} reads text and {takers['examples']} doesn't, so they can't be compared.")
    unit = next(iter(takers))
    if (options.max_new_tokens or options.generate) and not generates:
        raise InputError("--generate and --max_new_tokens are for models that write text. Leave them out.")
    shortest = min(contexts, key=contexts.__getitem__)
    most = contexts[shortest] - 2 * generates  # tokens are written after the prompt
    for key in ("sequence_length", "max_new_tokens"):
        if unit == "tokens" and (getattr(options, key) or 0) > most:
            raise InputError(f"--{key} is {getattr(options, key)}, but {shortest} has room for {most} tokens.")
    usual = min(USUAL_LENGTH, contexts[shortest] - 2)  # RoBERTa takes two fewer than it has positions
    workload = Workload(
        batch_size=options.batch_size,
        length=options.sequence_length or usual,
        new_tokens=options.max_new_tokens or min(64, usual),
        rounds=options.rounds or 5,
        dtype=options.dtype and getattr(torch, options.dtype),
        device=device,
        trusts_code=trusts_code,
    )
    return workload, unit


def _subject(everyone: list[Contender], flags: list[str], description: str) -> Subject:
    if any(flag.startswith("--model.revision") for flag in flags):
        raise InputError("bench can't tell which model --model.revision is for. Download it, and name its folder.")
    idle = [flag.partition("=")[0] for flag in flags if flag.startswith(_IDLE_FLAGS)]
    if idle:
        raise InputError(f"{idle[0]} would do nothing in `prunelab bench`. Leave it out.")
    run = next(filter(None, (run_of(each.name) for each in everyone)), None)  # whose settings say how to read the data
    subject = Subject("bench", description, str(run or everyone[0].source), ["--model.dtype=null", *flags])
    if subject.data is None or any(flag.startswith(("--evaluate.task", "--evaluate.datasets")) for flag in flags):
        raise InputError("bench scores on data.test alone. Use `prunelab test` for tasks and further test sets.")
    return subject


def _score(
    everyone: list[Contender], subject: Subject, controls: bool, has_stride: bool, workload: Workload, scratch: Path
) -> tuple[list[str], str]:
    """Adds the controls to `everyone`. Gives the metrics to show, and how they were measured."""
    dense = subject.module = subject.open(everyone[0].source)
    subject.prepare_data()
    if dense.head_is_random:
        raise InputError(
            f"{everyone[0].name} has no head for these labels. Name a run that trained the dense model first."
        )
    has_scorer = llama_cpp.is_installed(llama_cpp.SCORER)
    as_gguf = can_be_gguf(dense.network, dense.tokenizer) and (has_scorer or any(c.kind == "gguf" for c in everyone))
    as_gguf &= workload.batch_size == 1  # llama.cpp is timed on one text at a time
    has_gguf = (controls and as_gguf) or any(each.kind == "gguf" for each in everyone)
    scoring = Scoring(dense, subject.data, subject.batches, workload.device, has_gguf)
    if scoring.halves and has_stride:
        raise InputError("llama.cpp scores the second half of each window, so --evaluate.stride would do nothing.")
    for control in make_controls(everyone[0], dense.network, dense.tokenizer, as_gguf, scratch) if controls else ():
        control.engine = _engine(control)
        everyone.append(control)
    is_one_vocabulary = scoring.score(everyone, subject.open, scratch)
    metrics = [name for name in headline_metrics(everyone[0].figures, not is_one_vocabulary) if name != KL]
    figures = everyone[0].figures
    method = f"Quality is on {figures['count']:,} {'tokens' if 'perplexity' in figures else 'examples'}"
    if scoring.halves:
        return metrics, f"{method}, each in the second half of a window of up to {scoring.halves.length}."
    for each in (each for each in everyone if each.kind == "gguf"):
        each.engine = "llama.cpp, scored in torch"
    why = "it scores only plain text" if has_scorer else f"its {llama_cpp.SCORER} isn't on the PATH"
    return metrics, f"{method}." + f" GGUF files weren't scored in llama.cpp, as {why}." * has_gguf


def _write(frontier: Frontier, paths: list[Path]) -> None:
    for path in paths:
        if path.suffix.lower() in _FIGURES:
            frontier.draw(path)
        else:
            with atomic(path) as partial:
                partial.write_text(
                    frontier.as_csv() if path.suffix.lower() == ".csv" else frontier.as_markdown(), "utf-8"
                )
        print(printable(f"Wrote {path}"))
