"""Tie the status of an MLflow run to the outcome of a block of code."""

from collections.abc import Iterator
from contextlib import contextmanager

from segcore.errors import Interrupted, SegcoreError
from segcore.runs.lease import Lease
from segcore.storage import StoragePath
from segcore.tracking.tracker import Tracker


@contextmanager
def start_tracking(lease: Lease, storage: StoragePath, enabled: bool) -> Iterator[Tracker]:
    """Yield a tracker. On exit, terminate the leased directory's MLflow run as FINISHED, KILLED or FAILED.

    Args:
        lease: The lease on the run or sweep directory.
        storage: The storage that contains that directory.
        enabled: The ``track`` setting. If it is False, the tracker sends nothing.
    """
    tracker = Tracker(storage, enabled)
    status = "FAILED"
    try:
        yield tracker
        status = "FINISHED"
    except (Interrupted, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        try:
            if enabled and status != "FINISHED":
                lease.check_ownership()
            tracker.log(lease.path.parent, status=status)
        except SegcoreError:  # Another job has taken over the directory, and now owns its MLflow run too.
            tracker.discard_pending_updates()
        tracker.close()
