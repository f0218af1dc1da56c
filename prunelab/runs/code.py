"""Hash the user's own code: a module, and whatever of theirs it imports."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

# Their versions are in the result, and upgrading one shouldn't strand a run.
_LIBRARIES = {"prunelab", "torch", "lightning", "torchmetrics", "torchvision", "transformers", "peft", "bitsandbytes"}
_INSTALLED = [Path(sysconfig.get_path("stdlib")), *map(Path, [*site.getsitepackages(), site.getusersitepackages()])]


def own_module(import_path: str) -> str | None:
    """The module of a class or function that a config names, if it is loaded and isn't a library's."""
    parts = import_path.split(".")
    if parts[0] in _LIBRARIES or parts[0] in sys.stdlib_module_names or not all(map(str.isidentifier, parts)):
        return None
    for length in range(len(parts) - 1, 0, -1):
        module = ".".join(parts[:length])
        if hasattr(sys.modules.get(module), parts[length]):
            return module
    return None


def code_digest(module: str) -> str | None:
    """Comments and layout don't count. None for code that has no file, as in a notebook."""
    package, sources, waiting, seen = module.partition(".")[0], {}, [module], {module}
    while waiting:
        name = waiting.pop()
        file = _source_file(name, package)
        if file is None:
            continue
        tree = ast.parse(file.read_bytes())
        sources[name] = ast.unparse(tree)
        found = set(_imports(tree, name if file.stem == "__init__" else name.rpartition(".")[0])) - seen
        seen |= found
        waiting += found
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest() if sources else None


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Inside functions too. Some of the names aren't modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _source_file(module: str, package: str) -> Path | None:
    """Found without importing anything. Of installed code, only the named class's own `package` counts."""
    top, *inner = module.split(".")
    if top in _LIBRARIES or top in sys.stdlib_module_names:
        return None
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    for part in inner:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(f"{spec.name}.{part}", list(folders)) if spec and folders else None
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    file = Path(str(spec.origin))
    return None if top != package and any(map(file.is_relative_to, _INSTALLED)) else file
