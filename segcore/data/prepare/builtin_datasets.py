"""The data sets that segcore can download or generate by name."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from segcore.data.prepare.formats import camvid, demo
from segcore.storage import LocalPath, StoragePath, StoragePathLike, parse_storage_path


class BuiltinDataset(NamedTuple):
    write_raw_files: Callable[[Path], None]  # It fills the given directory.
    version: str  # Part of the cache key.


BUILTIN_DATASETS = {
    "camvid": BuiltinDataset(camvid.download, camvid.COMMIT[:12]),
    "demo": BuiltinDataset(demo.generate_dataset, f"synthetic-{demo.VERSION}"),
}


@contextmanager
def resolve_sources(sources: Sequence[StoragePathLike]) -> Iterator[list[StoragePath]]:
    """Yield ``sources`` as storage paths. A single built-in name yields a temporary directory with its raw files."""
    if len(sources) > 1 or sources[0] not in BUILTIN_DATASETS:
        yield [parse_storage_path(source) for source in sources]
        return
    with tempfile.TemporaryDirectory() as directory:
        BUILTIN_DATASETS[str(sources[0])].write_raw_files(Path(directory))
        yield [LocalPath(Path(directory))]
