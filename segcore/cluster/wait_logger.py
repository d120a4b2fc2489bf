"""Log which cluster resources a job is waiting for."""

import logging
import time

from segcore.cluster.nodes import list_live_nodes, subtract_used_resources
from segcore.cluster.placement import Placement
from segcore.cluster.ray_private_api import describe_autoscaler_activity

logger = logging.getLogger(__name__)

FIRST_WAIT_LOG_SECONDS = 30  # Workers take about 10 seconds to start even when their resources are free.
WAIT_LOG_INTERVAL_SECONDS = 300
AUTOSCALER_POLL_SECONDS = 2


class ResourceWaitLogger:
    """Logs "Waiting for <description>" periodically, and whenever the autoscaler's activity changes.

    Args:
        description: The resources that the job is waiting for.
        log_immediately: Log the first message now. Set it if the resources are known to be unavailable.
    """

    def __init__(self, description: str, log_immediately: bool) -> None:
        self._description = description
        self._last_activity = ""
        self._logged_at = time.monotonic()
        self._polled_at = time.monotonic()
        self._log_interval = FIRST_WAIT_LOG_SECONDS
        if log_immediately:
            self._log("")

    @classmethod
    def from_placement(cls, placement: Placement) -> "ResourceWaitLogger":
        """Create a logger that logs immediately if the placement's workers do not fit in the free resources."""
        free_capacity = placement.compute_capacity(subtract_used_resources(list_live_nodes()))
        return cls(str(placement), log_immediately=free_capacity < placement.min_workers)

    def poll(self) -> None:
        """Log a message if one is due. Call this repeatedly while waiting."""
        now = time.monotonic()
        if now - self._polled_at <= AUTOSCALER_POLL_SECONDS:
            return
        self._polled_at = now
        activity = describe_autoscaler_activity()
        has_new_activity = activity and activity != self._last_activity
        if has_new_activity or now - self._logged_at > self._log_interval:
            self._log(activity or "Run `ray status` to see the pending resource requests.")

    def _log(self, activity: str) -> None:
        logger.info(f"Waiting for {self._description}. {activity}".rstrip())
        self._last_activity = activity
        self._logged_at = time.monotonic()
        self._log_interval = WAIT_LOG_INTERVAL_SECONDS
