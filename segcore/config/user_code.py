"""Names, hashes and imports custom code: a model, a loss or an augmentation.

For safety, segcore imports code only if the user names it in the current command, and never because a stored run does.
"""

import hashlib
import importlib
import importlib.util
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Container, Mapping
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

from segcore.config.schema import flatten_settings
from segcore.errors import UserError

# These settings can name custom code. The values are the terms that error messages use.
CUSTOM_CODE_SETTINGS = {"model": "model", "loss.function": "loss", "augment.function": "augmentation"}

FILE_MODULE_PREFIX = "segcore_user_"  # The name of a module that is imported from `file.py` starts with this.
_file_import_counter = itertools.count()

CustomCode = dict[str, Callable]


def is_import_path(name: str | None) -> TypeGuard[str]:
    """Return whether ``name`` has the form ``file.py:Name`` or ``module:Name``."""
    return ":" in (name or "")


def find_import_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the flat ``settings`` that name custom code."""
    return {key: settings[key] for key in CUSTOM_CODE_SETTINGS if is_import_path(settings.get(key))}


def require_explicit_import_paths(
    stored_settings: Mapping[str, Any], explicit_keys: Container[str], subject: object
) -> None:
    """Raise ``UserError`` if ``stored_settings`` name custom code that the user has not passed again.

    Args:
        stored_settings: The flat settings of a run or a trial.
        explicit_keys: The settings that the user passed in the current command.
        subject: The run or sweep, as the message should name it.
    """
    for key in find_import_paths(stored_settings):
        if key not in explicit_keys:
            raise UserError(
                f"{subject} uses a custom {CUSTOM_CODE_SETTINGS[key]}, and segcore never imports code that only stored "
                f"settings name. Give {key.removesuffix('.function')}= again."
            )


def replace_callables_with_names(settings: Mapping[str, Any]) -> tuple[dict[str, Any], CustomCode]:
    """Flatten ``settings`` and replace each callable, also within lists, with its name.

    Returns:
        The flat settings, and the callables by name.

    Raises:
        UserError: If ``model`` is a module instance, or if two different callables have the same name.
    """
    code_by_name: CustomCode = {}

    def replace_callables(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [replace_callables(key, item) for item in value]
        if not callable(value):
            return value
        if key == "model" and hasattr(value, "state_dict") and not inspect.isclass(value):
            raise UserError(
                f"model is an instance of {type(value).__name__}. Pass the model's class, or a function of num_classes "
                "that builds it, so that seed determines its initial weights."
            )
        name = get_callable_name(value)
        if code_by_name.setdefault(name, value) is not value:
            raise UserError(f"Two callables are both called {name}. Give each class or function a unique name.")
        return name

    flat_settings = flatten_settings(settings)
    for key, value in flat_settings.items():
        if key in CUSTOM_CODE_SETTINGS:
            flat_settings[key] = replace_callables(key, value)
    return flat_settings, code_by_name


def remove_module_prefix(import_path: str) -> str:
    """Return ``Name(arguments)`` for ``module:Name(arguments)``. The arguments may contain colons."""
    return re.sub(r"^[^(]*:", "", import_path)


def is_same_code_name(first_name: str | None, second_name: str | None) -> bool:
    """Return whether two import paths differ at most in their file or module, as they do after a file is moved."""
    if not (is_import_path(first_name) and is_import_path(second_name)):
        return False
    return remove_module_prefix(first_name) == remove_module_prefix(second_name)


def get_callable_name(code: Callable) -> str:
    """Return ``module:Name``, followed by any bound arguments or a hash, so that different code has different names."""
    arguments: list[str] = []
    while isinstance(code, partial):
        positional = [_format_stable_repr(value) for value in code.args]
        keywords = [f"{key}={_format_stable_repr(value)}" for key, value in sorted(code.keywords.items())]
        arguments = positional + keywords + arguments
        code = code.func
    name = getattr(code, "__name__", type(code).__name__)
    if inspect.isfunction(code) and (name == "<lambda>" or code.__closure__):
        arguments.append(_format_hash_tag(_describe_function_contents(code)))
    elif not inspect.isroutine(code) and not inspect.isclass(code):  # It is an instance, such as a loss module.
        attributes = sorted(getattr(code, "__dict__", {}).items())
        arguments.append(_format_hash_tag([_format_stable_repr(attribute) for attribute in attributes]))
    import_path = f"{code.__module__}:{name}"
    return f"{import_path}({', '.join(arguments)})" if arguments else import_path


def _format_hash_tag(parts: list[str]) -> str:
    return f"#{hashlib.sha256(repr(parts).encode()).hexdigest()[:6]}"


def _format_stable_repr(value: object) -> str:
    """Return a representation without memory addresses, which is the same in every process."""
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _describe_function_contents(function: FunctionType) -> list[str]:
    """Return the referenced names, constants, defaults and captured values, which distinguish same-named functions."""
    code = function.__code__
    constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
    defaults = function.__defaults__ or ()
    captured_values = [cell.cell_contents for cell in function.__closure__ or ()]
    return [_format_stable_repr(value) for value in (*code.co_names, *constants, *defaults, *captured_values)]


def hash_source_code(code: Callable) -> str | None:
    """Return a hash of the source of a class or function, excluding the code that it calls.

    The result is None for a lambda, and for code without a source file, such as code from an interactive prompt.
    """
    while isinstance(code, partial):
        code = code.func
    if getattr(code, "__name__", "") == "<lambda>":  # `getsource` would return the whole enclosing statement.
        return None
    try:
        return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:16]
    except (OSError, TypeError):
        return None


def import_code(import_path: str) -> Callable:
    """Import ``path/to/file.py:Name`` or ``package.module:Name``, which the user must have passed explicitly.

    Raises:
        UserError: If the file, the module or the attribute cannot be imported.
    """
    module_name, _, attribute = import_path.rpartition(":")
    try:
        if module_name.endswith(".py"):
            module = _import_file(module_name)
        else:
            _add_to_sys_path(os.getcwd())
            module = importlib.import_module(module_name)
        return getattr(module, attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(f"Cannot import {import_path}: {error}") from error


def _import_file(filename: str) -> ModuleType:
    path = Path(filename).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"The file {filename} does not exist.")
    _add_to_sys_path(str(path.parent))  # The file may import other modules from its directory.
    # The name is unique, because `inspect` finds a class's source through `sys.modules`, and filenames can be equal.
    module_name = f"{FILE_MODULE_PREFIX}{path.stem}_{next(_file_import_counter)}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _add_to_sys_path(directory: str) -> None:
    if directory not in sys.path:
        sys.path.append(directory)
