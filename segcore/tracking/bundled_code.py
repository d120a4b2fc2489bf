"""Import the custom code that an MLflow model bundles, in isolation from the other modules of the process.

Two models can bundle different versions of a module with the same name, and the process may have imported a third.
"""

import ast
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from segcore.config.user_code import import_code
from segcore.runs.model_code import ModelCode

_IMPORT_STATE_LOCK = threading.RLock()  # MLflow's server handles requests in threads, which share sys.modules.


class BundledCode:
    """The source files in ``directory`` that ``index`` describes."""

    def __init__(self, directory: Path, index: ModelCode) -> None:
        self._directory = directory.absolute()
        self._index = index
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make imports inside the block resolve to the bundled modules, and restore the import state on exit."""
        with _IMPORT_STATE_LOCK:
            original_path = sys.path
            hidden_modules = self._pop_local_modules()
            sys.modules.update(self._modules)
            sys.path = [str(self._directory), *original_path]
            try:
                yield
            finally:
                sys.path = original_path
                self._modules = self._pop_local_modules()
                sys.modules.update(hidden_modules)

    def import_factory(self) -> Callable:
        """Return the model's class or function. Call this inside ``activate()``."""
        import_path = self._index.import_path
        if ".py:" in import_path:
            import_path = f"{self._directory}/{import_path}"
        factory = import_code(import_path)
        keywords = {key: ast.literal_eval(literal) for key, literal in self._index.keywords.items()}
        return partial(factory, **keywords) if keywords else factory

    def _pop_local_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._index.local_modules]
        return {name: sys.modules.pop(name) for name in names}
