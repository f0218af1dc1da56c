"""Turn the parser's and Lightning's complaints into one message about one key."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

from jsonargparse import ArgumentParser
from lightning.fabric.utilities.exceptions import MisconfigurationException

from prunelab.cli.vocabulary import classes_for
from prunelab.compat.lightning import setting_names
from prunelab.core.errors import InputError, first_line, nearest
from prunelab.core.precision import is_out_of_memory
from prunelab.runs.result import RunResult

_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "NoneType": "null"}
_NOISE = r"Parser key \S+|(Does not validate|Subtypes:|Given value type).*|Errors:|- Expected a <class 'NoneType'>"

_OUT_OF_MEMORY = {
    "check": ("loading the model and its data", "Set model.offload=disk, or model.dtype=bfloat16."),
    "evaluate": ("evaluating", "Lower data.batch_size or data.sequence_length, or set model.offload to cpu or disk."),
    "prune": (
        "pruning",
        "Lower data.batch_size, data.sequence_length or pruning.calibration_samples, or set model.offload=disk.",
    ),
    "finetune": ("fine-tuning", "Lower data.batch_size, set model.gradient_checkpointing=true, or add a budget."),
    "export": ("exporting", "Set model.offload=disk, or model.dtype=bfloat16."),
}


def explain(error: Exception, parser: ArgumentParser) -> str:
    """jsonargparse reports each failed branch of a union type. Keep the one that says something, and add the fix."""
    text = str(error)
    keys = [*re.findall(r'Parser key "([^"]+)"', text), *re.findall(r"Group '([^']+)' does not", text)]
    key = ".".join(name for name in keys if name != "config")
    classes = re.findall(r"Problem with given class_path '([^']+)'", text)
    unknown = r"(?:Option|accept option) '([^']+)'|unrecognized arguments: (\S[^=\s]*)"
    match = re.search(unknown, text)
    if match:
        name = (match[1] or match[2]).lstrip("-")
        return _unknown_key(key, name, classes[-1] if classes else None, parser)
    match = re.search(r"arguments are required: ([\w.]+)", text)
    if match:
        missing = f"{key}.{match[1]}".lstrip(".")
        return f"{missing} is missing. Set it in the config file, or with --{missing}=..."
    match = re.search(r"Expected a dot import path string: (.*)", text)
    if match:
        return f"{key} is {match[1]}, which is no known class. Use {_known_classes(key)}your own class's import path."
    match = re.search(r"No module named '[^']+'|module '[^']+' has no attribute '[^']+'", text)
    if match:
        advice = "Install its package, or add it to PYTHONPATH" if match[0].startswith("No") else "Check its spelling"
        return f"{key} names a class that can't be imported: {match[0]}. {advice}."
    match = re.search(r"Import path (\S+ )?does not correspond to a subclass of (\w+)", text)
    if match:
        return f"{key} names a class that isn't a {match[2]}. Use {_known_classes(key)}a subclass of your own."
    expected = dict.fromkeys(map(_readable, re.findall(r"Expected a (<class '\w+'>|typing\.Literal\[.*?\])", text)))
    value = re.search(r"(?:Got|Given) value: (.*)", text)
    if key and value and expected.keys() - {"null"}:
        return f"{key} is {value[1]}, but it must be {' or '.join(kind for kind in expected if kind != 'null')}."
    details = " ".join(re.sub(_NOISE, "", text).replace('in "<unicode string>",', "at").split())
    return f"{key or 'The config'} can't be used: {details:.400}"


def _unknown_key(section: str, name: str, class_path: str | None, parser: ArgumentParser) -> str:
    key = f"{section}.{name}".lstrip(".")
    if class_path is None:
        return f"{key} is not a setting. The nearest are: {nearest(key, setting_names(parser))}."
    cls = resolve_name(class_path)
    options = nearest(name, inspect.signature(cls).parameters)
    hint = (
        f"Its nearest are: {options}." if options else "It takes none. Choose another class, or make yours a dataclass."
    )
    return f"{key} is not a setting of {cls.__name__}. {hint}"


def _known_classes(key: str) -> str:
    names = classes_for(key.rpartition(".")[2])
    return f"{', '.join(names)} or " if names else ""


def _readable(kind: str) -> str:
    if kind.startswith("typing.Literal"):
        return kind.removeprefix("typing.Literal[").removesuffix("]").replace("'", "").replace(", ", " or ")
    name = kind.split("'")[1]
    return _TYPE_NAMES.get(name, f"a {name}")


@contextmanager
def reported(section: str) -> Iterator[None]:
    """Whatever a constructor rejects in here is the user's setting."""
    try:
        yield
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise _own_error(error) or InputError(f"In the {section} settings: {first_line(error, 3)}") from error


@contextmanager
def naming_the_stage(result: RunResult) -> Iterator[None]:
    """Say where memory ran out, and what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        doing, advice = _OUT_OF_MEMORY.get(result.stage, _OUT_OF_MEMORY["check"])
        raise MemoryError(f"Memory ran out while {doing}. {advice} `prunelab estimate` gives the parts.") from error


def _own_error(error: BaseException | None) -> InputError | None:
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__ or error.__context__
    return None if error is None else InputError(str(error))
