"""Communication between the workers and the driver, through an actor that queues events.

Workers send metrics, log messages and errors, and the driver sends back stop requests. Only the driver therefore needs
MLflow and the terminal. Workers exchange events on a background thread, so no training step blocks on Ray.
"""

import io
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from segcore.cluster.nodes import get_current_node_id
from segcore.cluster.placement import Placement
from segcore.cluster.ray_private_api import get_draining_node_ids
from segcore.cluster.session import initialize_worker
from segcore.cluster.wait_logger import ResourceWaitLogger
from segcore.errors import SegcoreError
from segcore.render import terminal
from segcore.runs.run import HistoryRow

POLL_SECONDS = 0.2
WORKER_TIMEOUT_SECONDS = 5  # Without a heartbeat for this long, no worker is considered to be running.


@dataclass(frozen=True)
class MetricsEvent:
    run_name: str
    row: HistoryRow


@dataclass(frozen=True)
class LogEvent:
    run_name: str
    text: str


@dataclass(frozen=True)
class CompletionEvent:
    """A worker has ended. If ``error`` is None, the result is in the run directory."""

    run_name: str
    error: SegcoreError | None


WorkerEvent = MetricsEvent | LogEvent | CompletionEvent


@ray.remote(num_cpus=0)
class _EventQueueActor:
    def __init__(self) -> None:
        self.events: list[WorkerEvent] = []
        self.is_stop_requested = False
        self.draining_node_ids: set[str] = set()
        self.last_heartbeat_time: float | None = None

    def put_events(self, events: list[WorkerEvent], node_id: str, is_heartbeat: bool) -> tuple[bool, bool]:
        """Queue a worker's events. Return whether the driver requests a stop, and whether the node is draining."""
        self.events += events
        if is_heartbeat:
            self.last_heartbeat_time = time.monotonic()
        return self.is_stop_requested, node_id in self.draining_node_ids

    def pop_events(self, is_stop_requested: bool, draining_node_ids: set[str]) -> tuple[list[WorkerEvent], bool]:
        """Record the driver's state. Return the queued events, and whether any worker has sent a recent heartbeat."""
        self.is_stop_requested = is_stop_requested
        self.draining_node_ids = draining_node_ids
        events = self.events
        self.events = []
        if self.last_heartbeat_time is None:
            return events, False
        return events, time.monotonic() - self.last_heartbeat_time < WORKER_TIMEOUT_SECONDS


@contextmanager
def open_event_queue() -> Iterator[Any]:
    """Start the event queue actor on the calling node, and yield its handle."""
    label_selector = {"ray.io/node-id": get_current_node_id()}
    event_queue = _EventQueueActor.options(label_selector=label_selector).remote()  # type: ignore[attr-defined]
    try:
        yield event_queue
    finally:
        ray.kill(event_queue)


def run_with_event_polling(
    event_queue: Any,
    placement: Placement,
    function: Callable[[], object],
    on_event: Callable[[WorkerEvent], None],
    should_stop: Callable[[], bool],
) -> bool:
    """Run ``function`` on a background thread of the driver, and pass events to ``on_event`` until it ends.

    An exception that ``function`` raises is raised again on the calling thread.

    Returns:
        True if ``function`` ended. False if a stop was requested while no worker was running to save a checkpoint, in
        which case the thread is abandoned.
    """
    future: Future[object] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    wait_logger: ResourceWaitLogger | None = ResourceWaitLogger.from_placement(placement)
    threading.Thread(target=run_function, daemon=True).start()
    while True:
        # Completion is checked before the queue is read, so that the last events are not lost.
        has_ended = bool(wait([future], POLL_SECONDS).done)
        draining_node_ids = get_draining_node_ids()
        is_stop_requested = should_stop() or get_current_node_id() in draining_node_ids
        events, has_live_worker = ray.get(event_queue.pop_events.remote(is_stop_requested, draining_node_ids))
        for event in events:
            on_event(event)

        if has_ended:
            future.result()
            return True
        if has_live_worker:
            wait_logger = None
        elif is_stop_requested:
            return False
        else:
            wait_logger = wait_logger or ResourceWaitLogger(str(placement), log_immediately=False)
            wait_logger.poll()


class WorkerReporter(io.TextIOBase):
    """The training loop's reporter on a worker. It is also the file that the worker's console writes to."""

    def __init__(self, event_queue: Any, run_name: str) -> None:
        self._event_queue = event_queue
        self._run_name = run_name
        self._node_id = get_current_node_id()
        self._pending_events: list[WorkerEvent] = []
        self._lock = threading.Lock()
        self.is_stopping = False
        self.is_draining = False

    def report(self, row: HistoryRow) -> None:
        self._enqueue(MetricsEvent(self._run_name, row))

    def should_stop(self) -> bool:
        return self.is_stopping or self.is_draining

    def write(self, text: str) -> int:
        if text.strip():
            self._enqueue(LogEvent(self._run_name, text.rstrip("\n")))
        return len(text)

    def report_completion(self, error: SegcoreError | None) -> None:
        self._enqueue(CompletionEvent(self._run_name, error))

    def sync_with_driver(self, is_heartbeat: bool = False) -> None:
        """Send the pending events, and update ``is_stopping`` and ``is_draining``."""
        with self._lock:
            events = self._pending_events
            self._pending_events = []
        try:
            reply = self._event_queue.put_events.remote(events, self._node_id, is_heartbeat)
            self.is_stopping, self.is_draining = ray.get(reply)
        except ray.exceptions.RayError:  # The driver has exited.
            self.is_stopping = True

    def _enqueue(self, event: WorkerEvent) -> None:
        with self._lock:
            self._pending_events.append(event)


@contextmanager
def connect_worker(event_queue: Any, run_name: str) -> Iterator[WorkerReporter]:
    """Initialize a worker for one run, and yield a reporter that a background thread syncs with the driver."""
    initialize_worker()
    reporter = WorkerReporter(event_queue, run_name)
    reporter.sync_with_driver()
    exit_event = threading.Event()

    def send_heartbeats() -> None:
        while not exit_event.wait(POLL_SECONDS):
            reporter.sync_with_driver(is_heartbeat=True)

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    terminal.console.file = reporter  # type: ignore[assignment]
    try:
        yield reporter
    finally:
        exit_event.set()
        thread.join()
        reporter.sync_with_driver()
