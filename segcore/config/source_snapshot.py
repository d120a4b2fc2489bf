"""Collect the source files of a custom model, so that it can be rebuilt on a machine that does not have them.

Collecting reads files and parses their ``import`` statements. It executes none of them.
"""

import ast
import importlib.metadata
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType

from segcore.config.user_code import FILE_MODULE_PREFIX

MAX_FILE_COUNT = 500
MAX_TOTAL_BYTES = 20_000_000


class SnapshotError(Exception):
    """The model cannot be rebuilt from source files. The message completes the sentence "... because"."""


@dataclass
class SourceSnapshot:
    """The code of a custom model.

    Attributes:
        import_path: ``file.py:Name`` for one of ``files``, or ``module:Name``.
        keywords: The Python literal of each keyword argument that a ``functools.partial`` binds.
        files: The contents of the user's modules, by their path relative to a directory on ``sys.path``.
        local_modules: The top-level names under which ``files`` are imported.
        requirements: The pinned distributions that provide the other imports.
    """

    import_path: str
    keywords: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    local_modules: set[str] = field(default_factory=set)
    requirements: set[str] = field(default_factory=set)


def collect_source_snapshot(factory: Callable, import_path: str) -> SourceSnapshot:
    """Return the module that provides ``factory``, with the user's modules that it imports, transitively.

    Args:
        factory: The model's class or function, which is already imported.
        import_path: Its name in the ``model`` setting.

    Raises:
        SnapshotError: Importing source files would not reproduce ``factory``, or the files exceed the limits.
    """
    module, attribute, keywords = _find_definition(factory, import_path)
    spec = module.__spec__
    if module.__name__ == "__main__" or spec is None:
        raise SnapshotError("it is defined in the main script or in a notebook, instead of an importable file")

    if spec.name.startswith(FILE_MODULE_PREFIX):
        filename = Path(str(spec.origin)).name
        snapshot = SourceSnapshot(f"{filename}:{attribute}", keywords)
        _add_file(snapshot, spec, filename)
    else:
        snapshot = SourceSnapshot(f"{spec.name}:{attribute}", keywords)
        _add_module(snapshot, spec.name)
    return snapshot


def is_installed_path(path: Path) -> bool:
    """Return whether ``path`` belongs to the standard library, an installed package or segcore."""
    installed_directories = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    ]
    return any(path.is_relative_to(directory) for directory in installed_directories)


def _find_definition(factory: Callable, import_path: str) -> tuple[ModuleType, str, dict[str, str]]:
    """Return a module and its attribute that equal ``factory`` once the returned keyword literals are bound."""
    module_names = [import_path.partition(":")[0]]
    module_names += [name for name in reversed(list(sys.modules)) if name.startswith(FILE_MODULE_PREFIX)]
    module_names.append(getattr(factory, "__module__", ""))
    for module in filter(None, map(sys.modules.get, module_names)):
        for attribute, value in vars(module).items():
            if value is factory:
                return module, attribute, {}

    if not isinstance(factory, partial):
        raise SnapshotError("it is not defined at the top level of a module")
    if factory.args:
        raise SnapshotError("its functools.partial binds positional arguments")
    module, attribute, keywords = _find_definition(factory.func, import_path)
    return module, attribute, keywords | {key: _format_literal(key, value) for key, value in factory.keywords.items()}


def _format_literal(key: str, value: object) -> str:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise SnapshotError(f"the argument {key} of its functools.partial is not a Python literal") from error
    return repr(value)


def _add_module(snapshot: SourceSnapshot, name: str) -> None:
    """Add a module and its parent packages as files, or as a requirement if they are installed.

    ``name`` may also end in an attribute, or be an optional dependency that is missing. Those are ignored.
    """
    top_level_name, *submodule_names = name.split(".")
    if top_level_name in (*sys.stdlib_module_names, "segcore", "__main__"):
        return
    spec = _find_top_level_spec(top_level_name)
    if spec is None:
        return
    locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    if any(is_installed_path(Path(location)) for location in locations):
        snapshot.requirements.update(_get_requirements(top_level_name))
        return

    snapshot.local_modules.add(top_level_name)
    _add_file(snapshot, spec, _get_relative_path(spec))
    for submodule_name in submodule_names:
        spec = _find_submodule_spec(spec, submodule_name)
        if spec is None:
            return
        _add_file(snapshot, spec, _get_relative_path(spec))


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # The module is in sys.modules, but was not imported from a file.
        return None


def _find_submodule_spec(parent: ModuleSpec, name: str) -> ModuleSpec | None:
    """Find a submodule without ``importlib.util.find_spec``, which would import ``parent``."""
    spec = PathFinder.find_spec(name, list(parent.submodule_search_locations or []))
    if spec is None:
        return None
    submodule_spec = ModuleSpec(f"{parent.name}.{name}", spec.loader, origin=spec.origin)
    if spec.submodule_search_locations is not None:
        submodule_spec.submodule_search_locations = list(spec.submodule_search_locations)
    return submodule_spec


def _get_relative_path(spec: ModuleSpec) -> str:
    is_package = spec.submodule_search_locations is not None
    return spec.name.replace(".", "/") + ("/__init__.py" if is_package else ".py")


def _add_file(snapshot: SourceSnapshot, spec: ModuleSpec, relative_path: str) -> None:
    """Add the source file of a module, and everything that it imports."""
    if spec.origin is None or relative_path in snapshot.files:  # A namespace package has no file.
        return
    path = Path(spec.origin)
    if path.suffix != ".py":
        raise SnapshotError(f"it imports {path}, which is not Python source")
    try:
        source = path.read_bytes()
        tree = ast.parse(source)
    except (OSError, SyntaxError) as error:
        raise SnapshotError(f"{path} cannot be read: {error}") from error
    if spec.name in sys.modules and _has_changed(sys.modules[spec.name], tree):
        raise SnapshotError(f"{path} was edited after this process imported it")

    snapshot.files[relative_path] = source
    if len(snapshot.files) > MAX_FILE_COUNT or sum(map(len, snapshot.files.values())) > MAX_TOTAL_BYTES:
        raise SnapshotError(f"its source exceeds the limit of {MAX_FILE_COUNT} files or {MAX_TOTAL_BYTES:,} bytes")
    for name in _iter_imported_names(tree, spec.parent or ""):
        _add_module(snapshot, name)


def _iter_imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the absolute dotted name of every import in ``tree``, including those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:  # The relative import also fails at run time, so the model does not depend on it.
                continue
            yield from (f"{module_name}.{alias.name}" for alias in node.names)


def _has_changed(module: ModuleType, tree: ast.Module) -> bool:
    """Return whether a function or method of the imported ``module`` differs from its source in ``tree``."""
    filename = str(module.__file__)
    source_code_objects = set(_iter_code_objects(compile(tree, filename, "exec", dont_inherit=True)))
    members = list(vars(module).values())
    members += [member for value in members if inspect.isclass(value) for member in vars(value).values()]
    loaded_code_objects = [member.__code__ for member in members if inspect.isfunction(member)]
    return any(code.co_filename == filename and code not in source_code_objects for code in loaded_code_objects)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _iter_code_objects(constant)


@cache
def _get_requirements(top_level_name: str) -> list[str]:
    return [format_requirement(name) for name in _get_distributions_by_module().get(top_level_name, [])]


@cache
def _get_distributions_by_module() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


def format_requirement(distribution: str) -> str:
    """Pin the installed version of ``distribution``, without a local suffix such as "+cpu", which PyPI lacks."""
    return f"{distribution}=={importlib.metadata.version(distribution).partition('+')[0]}"
