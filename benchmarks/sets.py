"""Prepare shards of the five real data sets that are used to tune the defaults and to compare with baselines.

python benchmarks/sets.py SOURCES DEST

SOURCES has the directories camvid, aerial, nuclei and membrane. docs/performance.md gives the origin of each.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import segcore

DATASET_NAMES = ("camvid", "camvid-20", "aerial", "nuclei", "membrane")
AERIAL_CLASS_TABLE = """name,colour,ignore
building,#3C1098,
land,#8429F6,
road,#6EC1E4,
vegetation,#FEDD3A,
water,#E2A929,
unlabelled,#9B9B9B,yes
"""


def _copy_camvid_subset(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.txt"))
    frames = sorted(path.name for path in (destination / "train").iterdir())
    selected_frames = {frames[index] for index in np.linspace(0, len(frames) - 1, 20).astype(int)}
    for name in set(frames) - selected_frames:
        (destination / "train" / name).unlink()
        (destination / "trainannot" / name).unlink()


def _copy_aerial(source: Path, destination: Path) -> None:
    for tile, split in (("Tile 1", "train"), ("Tile 2", "train"), ("Tile 3", "val")):
        shutil.copytree(source / tile, destination / split / tile)
    (destination / "classes.csv").write_text(AERIAL_CLASS_TABLE)


def _copy_nuclei(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, dirs_exist_ok=True)
    for mask in destination.glob("*/masks/*"):
        Image.fromarray((np.asarray(Image.open(mask)) > 0).astype(np.uint8)).save(mask)


def _copy_membrane(source: Path, destination: Path) -> None:
    for file in source.glob("*/*.png"):
        target = destination / ("val" if int(file.stem) >= 24 else "train") / file.parent.name / file.name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)


# Each function copies a source into the layout to prepare. CamVid needs none.
COPY_FUNCTIONS = {
    "camvid-20": _copy_camvid_subset,
    "aerial": _copy_aerial,
    "nuclei": _copy_nuclei,
    "membrane": _copy_membrane,
}


def prepare_dataset(name: str, sources: Path, output_directory: Path) -> Path:
    """Prepare the data set ``name`` from its directory under ``sources``, and return the path of its shards."""
    source = sources / name.removesuffix("-20")
    with tempfile.TemporaryDirectory() as directory:
        if name in COPY_FUNCTIONS:
            destination = Path(directory) / source.name
            COPY_FUNCTIONS[name](source, destination)
            source = destination
        segcore.prepare(source, output_directory / name)
    return output_directory / name


if __name__ == "__main__":
    for dataset_name in DATASET_NAMES:
        prepare_dataset(dataset_name, Path(sys.argv[1]), Path(sys.argv[2]))
