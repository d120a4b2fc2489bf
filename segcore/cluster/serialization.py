"""Send user code to Ray workers, whose nodes do not have its source files."""

import sys
from pathlib import Path
from typing import Any

import ray

from segcore.config.source_snapshot import is_installed_path


def register_code_by_value(factory: Any) -> None:
    """Make Ray pickle the module that defines ``factory`` by value, along with the imported modules in its directory.

    The standard library, installed packages and segcore are still pickled by reference.

    Args:
        factory: A function, a class, or a ``functools.partial`` of one.
    """
    function = getattr(factory, "func", factory)
    defining_module = sys.modules.get(getattr(function, "__module__", ""))
    source_file = getattr(defining_module, "__file__", None)
    if not source_file:
        return

    source_directory = Path(source_file).parent
    for name, module in list(sys.modules.items()):
        # Reading __dict__ avoids triggering the __getattr__ of lazily loaded modules.
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "/")
        if path.is_relative_to(source_directory) and not is_installed_path(path) and name == module.__name__:
            ray.cloudpickle.register_pickle_by_value(module)
