import shutil
import subprocess
import sys
import zipfile

from tests.fixtures.services import REPOSITORY_ROOT


def test_wheel_contains_every_package_file(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(REPOSITORY_ROOT / "segcore", source / "segcore", ignore=shutil.ignore_patterns("__pycache__"))
    for filename in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / filename, source)
    expected_paths = {str(path.relative_to(source)) for path in (source / "segcore").rglob("*.*")}

    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected_paths <= set(wheel.namelist())
