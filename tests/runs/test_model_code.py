"""Which source files a run stores for a custom model, and whether they rebuild it."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
from pydantic import ValidationError

from segcore.config import source_snapshot
from segcore.config.user_code import get_callable_name, import_code
from segcore.runs.model_code import read_model_code, write_model_code
from segcore.storage import parse_storage_path
from segcore.tracking.bundled_code import BundledCode

BUILD_SOURCE = "def build(size=1):\n    return size\n"


@pytest.fixture(autouse=True)
def _isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] == "lab" or name.startswith("lab_"):
            del sys.modules[name]


def write_files(sources):
    for name, source in sources.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


def store_code(factory, import_path=None):
    """Store the code of ``factory`` in ``run/``, and return the reason for a failure, if any."""
    return write_model_code(parse_storage_path("run"), factory, import_path or get_callable_name(factory))


def read_index():
    return read_model_code(parse_storage_path("run"))


def call_stored_factory():
    code = BundledCode(Path("run/code"), read_index())
    with code.activate():
        return code.import_factory()()


def test_only_imported_files_are_stored():
    write_files(
        {
            "net.py": f"import json, segcore, lab_blocks\n{BUILD_SOURCE}",
            "lab_blocks.py": "def load():\n    from lab_utils.math import square\n    import lab_missing",
            "lab_utils/math.py": "square = 4",
            "lab_utils/unused.py": "",
            "lab_credentials.py": "",
        }
    )
    store_code(import_code("net.py:build"), "net.py:build")
    assert read_index().files == ["lab_blocks.py", "lab_utils/math.py", "net.py"]


def test_package_with_relative_imports_is_rebuilt():
    write_files(
        {
            "lab/__init__.py": "",
            "lab/sizes.py": "SIZE = 7",
            "lab/nets/__init__.py": "from .small import build",
            "lab/nets/small.py": "from .. import sizes\ndef build():\n    return sizes.SIZE",
        }
    )
    store_code(import_code("lab.nets:build"), "lab.nets:build")
    Path("lab").rename("moved")
    assert call_stored_factory() == 7


def test_installed_model_is_stored_as_requirement():
    store_code(import_code("timm:create_model"), "timm:create_model")
    assert read_index().files == []
    assert read_index().requirements == [source_snapshot.format_requirement("timm")]


def test_partial_keeps_its_literal_keywords():
    write_files({"lab.py": BUILD_SOURCE})
    store_code(partial(import_code("lab:build"), size=(2, "a")))
    assert call_stored_factory() == (2, "a")


def test_files_of_same_name_are_not_confused():
    write_files({"first/net.py": BUILD_SOURCE, "second/net.py": BUILD_SOURCE.replace("1", "2")})
    first_factory = import_code("first/net.py:build")
    import_code("second/net.py:build")
    store_code(first_factory, "first/net.py:build")
    assert call_stored_factory() == 1


def test_storing_again_removes_files_that_are_no_longer_imported():
    write_files({"old.py": BUILD_SOURCE, "new.py": BUILD_SOURCE})
    for import_path in ("old.py:build", "new.py:build"):
        store_code(import_code(import_path), import_path)
    assert [path.name for path in Path("run/code").iterdir()] == ["new.py"]


def test_partial_with_non_literal_keyword_is_not_stored():
    write_files({"lab.py": BUILD_SOURCE})
    assert "size" in store_code(partial(import_code("lab:build"), size=object()))


def test_file_edited_after_import_is_not_stored():
    write_files({"lab.py": BUILD_SOURCE})
    factory = import_code("lab:build")
    write_files({"lab.py": BUILD_SOURCE.replace("return size", "return -size")})
    assert "edited" in store_code(factory)
    assert read_index() is None


def test_main_script_is_not_stored(monkeypatch):
    write_files({"script.py": BUILD_SOURCE})
    factory = runpy.run_path("script.py", run_name="__main__")["build"]
    monkeypatch.setattr(sys.modules["__main__"], "build", factory, raising=False)
    assert "main script" in store_code(factory)


def test_source_past_size_limit_is_not_stored(monkeypatch):
    monkeypatch.setattr(source_snapshot, "MAX_TOTAL_BYTES", 10)
    write_files({"lab.py": BUILD_SOURCE})
    assert "limit" in store_code(import_code("lab:build"))


def test_index_cannot_list_files_outside_code_directory():
    index = {"import_path": "a:b", "keywords": {}, "files": ["../run.json"], "local_modules": [], "requirements": []}
    parse_storage_path("run/code.json").write_json(index)
    with pytest.raises(ValidationError, match="outside code/"):
        read_index()
