"""The public function ``segcore.list_runs``."""

from segcore.runs.listing import RunListing, read_run_listing
from segcore.storage import StoragePathLike, parse_storage_path


def list_runs(storage: StoragePathLike = "runs") -> RunListing:
    """List runs and sweep trials with their state, their scores and the settings that differ among them.

    Args:
        storage: A local directory or ``s3://`` prefix that contains runs, or the directory of one sweep.

    Returns:
        The listing that ``segcore runs --json`` prints. A run that cannot be read has the state ``"unreadable"``.

    Raises:
        UserError: ``storage`` does not exist or contains no runs.

    Example:
        >>> for run in segcore.list_runs("runs")["runs"]:
        ...     print(run["name"], run["state"], run["miou"])
    """
    return read_run_listing(parse_storage_path(storage))
