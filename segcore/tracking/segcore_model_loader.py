"""The ``loader_module`` of a logged model. MLflow imports a copy of this file, which is stored beside ``segcore.zip``.

segcore is bundled as one archive because MLflow transfers each file in a separate request.
"""

import atexit
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

ARCHIVE_FILENAME = "segcore.zip"


def _load_pyfunc(data_path: str) -> Any:
    """Load a model with the bundled segcore, unless the process has already imported segcore."""
    if "segcore" not in sys.modules:
        package_directory = tempfile.mkdtemp(prefix="segcore-")
        atexit.register(shutil.rmtree, package_directory, ignore_errors=True)
        shutil.unpack_archive(Path(__file__).with_name(ARCHIVE_FILENAME), package_directory)
        sys.path.insert(0, package_directory)

    from segcore.tracking import model

    return model._load_pyfunc(data_path)
