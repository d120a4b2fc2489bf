"""Copies prepared data to storage that all machines of a cluster can read."""

from segcore.data.manifest import Manifest
from segcore.data.prepare.hashing import hash_values
from segcore.errors import UserError
from segcore.runtime.threads import map_in_threads
from segcore.storage import StoragePath


def copy_to_shared_storage(data_directory: StoragePath, storage: StoragePath) -> StoragePath:
    """Copy the prepared data to ``storage/.data/<hash>`` unless it is already there, and return that path."""
    manifest = Manifest.find(data_directory)
    if not manifest:
        raise UserError(f"The prepared data at {data_directory} was removed while it was in use.")
    shards = manifest.shards
    content_hash = hash_values(manifest.fingerprint, [(shard.file, shard.sha256) for shard in shards])
    destination = storage / f".data/{content_hash}"
    if not Manifest.find(destination):
        contents = map_in_threads((data_directory / shard.file).read for shard in shards)
        for shard, content in zip(shards, contents, strict=True):
            (destination / shard.file).write(content)
        manifest.write(destination)  # The manifest comes last, as it marks the copy as complete.
    return destination
