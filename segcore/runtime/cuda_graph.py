"""Records CUDA graphs, and times and limits the training steps that are queued on a GPU."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

MAX_QUEUED_STEPS = 3
TIMED_STEP_COUNT = 16


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, because cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a non-default stream, as a capture requires. The device is synchronized before and after."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # One stream cannot reuse the blocks that are cached for another.
    with torch.cuda.stream(_get_side_stream(device)):
        yield
    torch.cuda.synchronize(device)


def record_graph(function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """Record the kernels that ``function`` launches on the current stream, without running them.

    Returns a function that replays them, and the tensor that ``function`` returned, which each replay overwrites.
    """
    graph = torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator_state = generator.clone_state()
    try:
        # The data loader's threads allocate pinned memory during the capture, which the default error mode forbids.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            output = function()
    except Exception:
        generator.graphsafe_set_state(generator_state)  # An aborted capture leaves the generator in capture mode.
        raise
    return graph.replay, output


class StepTimer:
    """Times steps on a GPU, and blocks the host once it is ``MAX_QUEUED_STEPS`` ahead.

    Replays are queued far faster than they run. Without a bound, pinned batches would accumulate, and a stop request
    would wait for all of them. On other devices this class does nothing.
    """

    def __init__(self, device: torch.device) -> None:
        # The durations are in seconds, and exclude data loading.
        self.durations: deque[float] = deque(maxlen=TIMED_STEP_COUNT)
        self._is_enabled = device.type == "cuda"
        self._queue: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def time_step(self) -> Iterator[None]:
        if not self._is_enabled:
            yield
            return
        start = torch.cuda.Event(enable_timing=True, blocking=True)
        end = torch.cuda.Event(enable_timing=True, blocking=True)
        start.record()
        yield
        end.record()
        self._queue.append((start, end))
        if len(self._queue) > MAX_QUEUED_STEPS:
            start, end = self._queue.popleft()
            end.synchronize()
            self.durations.append(start.elapsed_time(end) / 1000)
