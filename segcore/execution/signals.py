"""Turn SIGINT and SIGTERM into a stop request, so that training can save a checkpoint before it exits."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

logger = logging.getLogger(__name__)


@contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A further SIGINT raises ``KeyboardInterrupt``.

    Only the main thread can install signal handlers, so on any other thread the event is never set.
    """
    stop_event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop_event
        return

    def request_stop(signal_number: int, frame: FrameType | None) -> None:
        if not stop_event.is_set():
            # The signal may have interrupted this thread in the middle of a write, so another thread logs the message.
            message = "Saving a checkpoint before stopping. Press Ctrl-C again to stop immediately."
            threading.Thread(target=logger.info, args=(message,)).start()
            stop_event.set()
        elif signal_number == signal.SIGINT:
            raise KeyboardInterrupt

    previous_handlers = {number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
