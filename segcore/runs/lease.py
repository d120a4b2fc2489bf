"""Ensures that a run or a sweep has one writer at a time. A holder that has died does not block the next one.

On a disk, the lease is guarded by a file lock. Object stores differ in how they enforce conditional writes, so none are
used. Instead, each job writes a claim under a unique name and then lists all claims: of two concurrent jobs, at least
one sees the other's claim. This requires only list-after-write consistency, which is verified.
"""

import json
import logging
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from filelock import BaseFileLock, FileLock, Timeout

from segcore.errors import Failure, SegcoreError, UserError
from segcore.storage import S3Path, StoragePath, remove_temporary_files

logger = logging.getLogger(__name__)

LEASE_FILENAME = "lease.json"
CLAIMS_DIRECTORY = ".claims"
MAX_CLAIM_ATTEMPTS = 4  # Jobs that write their claims simultaneously back off and retry.
HEARTBEAT_INTERVAL_SECONDS = 2
# A holder on S3 is considered dead if its claim does not change for this long. No clocks are compared across machines.
HEARTBEAT_TIMEOUT_SECONDS = 15
POLL_INTERVAL_SECONDS = 0.5
FILE_LOCK_TIMEOUT_SECONDS = 0.5  # This is longer than `is_lease_held` holds the lock.
RELEASE_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Lease:
    """The right to write to a directory. It is sent to workers, which check it before each commit."""

    path: StoragePath
    owner: str

    def check_ownership(self) -> None:
        """Raise ``Failure`` if the lease file is missing or has another owner."""
        try:
            owner = self.path.read_json()["owner"]
        except FileNotFoundError as error:
            raise Failure(
                f"This job no longer holds the lease on {self.path.parent}, or {socket.gethostname()} cannot access "
                "that directory. With several machines, storage must be an s3:// prefix or a shared disk."
            ) from error
        if owner != self.owner:
            raise Failure(f"Another job has taken over {self.path.parent}, so this job stops without writing.")

    def release(self) -> None:
        """Delete the lease file, or raise ``Failure`` if another job owns it."""
        self.check_ownership()
        self.path.delete()

    def serialize(self) -> bytes:
        """Return the content of the lease file or a claim. ``beat`` is random, so each write changes the version."""
        return json.dumps({"owner": self.owner, "host": socket.gethostname(), "beat": uuid.uuid4().hex}).encode()


@contextmanager
def acquire_lease(directory: StoragePath) -> Iterator[Lease]:
    """Hold the lease on ``directory`` for the duration of the context.

    Raises:
        UserError: If a live job holds the lease, or if ``directory`` is not writable.
    """
    lease = Lease(directory / LEASE_FILENAME, uuid.uuid4().hex)
    lock = _acquire_s3_claim(lease) if isinstance(directory, S3Path) else _acquire_file_lock(directory)
    with lock:
        remove_temporary_files(directory)
        lease.path.write(lease.serialize())
        try:
            yield lease
        finally:
            _run_cleanup_with_timeout(lease.release)


def is_lease_held(directory: StoragePath) -> bool:
    """Return whether a live job holds the lease. On S3, this can block for ``HEARTBEAT_TIMEOUT_SECONDS``."""
    if not (directory / LEASE_FILENAME).is_file():
        return False
    if isinstance(directory, S3Path):
        return _is_holder_alive(directory)
    try:
        with _create_file_lock(directory).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _make_conflict_error(directory: StoragePath) -> UserError:
    return UserError(f"{directory} is being run by another job. Wait for it, stop it, or choose another name.")


def _create_file_lock(directory: StoragePath) -> BaseFileLock:
    return FileLock(str(directory / ".lock"))


@contextmanager
def _acquire_file_lock(directory: StoragePath) -> Iterator[None]:
    try:
        lock = _create_file_lock(directory).acquire(timeout=FILE_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise _make_conflict_error(directory) from None
    except OSError as error:
        raise UserError(f"Cannot write in {directory}: {error.strerror}.") from error
    with lock:
        yield


@contextmanager
def _acquire_s3_claim(lease: Lease) -> Iterator[None]:
    claim_path = lease.path.parent / CLAIMS_DIRECTORY / lease.owner
    _write_claim(lease, claim_path)
    stop_event = threading.Event()
    thread = threading.Thread(target=_send_heartbeats, args=(lease, claim_path, stop_event), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(RELEASE_TIMEOUT_SECONDS)
        _run_cleanup_with_timeout(claim_path.delete)


def _write_claim(lease: Lease, claim_path: StoragePath) -> None:
    """Make ``claim_path`` the directory's only claim, or raise ``UserError``."""
    directory = lease.path.parent
    for _ in range(MAX_CLAIM_ATTEMPTS):
        previous_owners = _list_claims(directory)
        if _is_holder_alive(directory):
            break
        for owner in previous_owners:
            (claim_path.parent / owner).delete()
        claim_path.write(lease.serialize())
        owners = _list_claims(directory).keys()
        if owners == {lease.owner}:
            return
        claim_path.delete()
        if lease.owner not in owners:
            raise UserError(
                f"The object store of {directory} does not list what was just written to it, so it cannot prevent two "
                "jobs from writing to one run. Use a store with consistent listings."
            )
        # The competing job may have withdrawn its claim too, so retry after a random delay.
        time.sleep(random.SystemRandom().uniform(0, HEARTBEAT_INTERVAL_SECONDS))
    raise _make_conflict_error(directory)


def _send_heartbeats(lease: Lease, claim_path: StoragePath, stop_event: threading.Event) -> None:
    """Rewrite the claim periodically until ``stop_event`` is set or another job deletes the claim."""
    is_failing = False
    while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
        try:
            if not claim_path.is_file():
                return  # Another job considered this one dead. `check_ownership` stops it before its next write.
            claim_path.write(lease.serialize())
            is_failing = False
        except Exception as error:  # If any error ended the heartbeats, another job could take over the run.
            if not is_failing:
                logger.warning(f"Cannot renew the lease, and will keep trying: {error}")
            is_failing = True


def _list_claims(directory: StoragePath) -> dict[str, str]:
    """Return a map from each claim's owner to its version tag, which every heartbeat changes."""
    return {entry.path: entry.version_tag for entry in (directory / CLAIMS_DIRECTORY).walk()}


def _read_version_tags(directory: StoragePath) -> set[str]:
    """Return the version tags of all claims and of the lease file."""
    tags = set(_list_claims(directory).values())
    with suppress(FileNotFoundError):
        tags.add((directory / LEASE_FILENAME).stat().version_tag)
    return tags


def _is_holder_alive(directory: StoragePath) -> bool:
    """Poll the claims and the lease file. Return True if one changes, and False if all disappear or on timeout."""
    previous_tags = _read_version_tags(directory)
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
    if previous_tags:
        logger.info(f"{directory} is locked. Waiting up to {HEARTBEAT_TIMEOUT_SECONDS} s for its holder's heartbeat.")
    while previous_tags and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
        tags = _read_version_tags(directory)
        if tags - previous_tags:
            return True
        previous_tags = tags
    return False


def _run_cleanup_with_timeout(cleanup: Callable[[], None]) -> None:
    """Run ``cleanup`` without blocking on a storage outage or masking the error that ended the job.

    A claim or a lease file that is left behind expires after ``HEARTBEAT_TIMEOUT_SECONDS``.
    """

    def run_cleanup() -> None:
        with suppress(SegcoreError, OSError):
            cleanup()

    thread = threading.Thread(target=run_cleanup, daemon=True)
    thread.start()
    thread.join(RELEASE_TIMEOUT_SECONDS)
