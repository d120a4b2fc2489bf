"""Runs a per-file computation in parallel chunks, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from segcore.render.terminal import show_progress
from segcore.runtime.threads import TaskRunner

FILES_PER_TASK = 64


def map_in_chunks[File, Result](
    function: Callable[[Sequence[File]], Result], files: Sequence[File], run_tasks: TaskRunner, description: str
) -> Iterator[Result]:
    """Yield ``function(chunk)`` for consecutive chunks of ``files``, in order. ``function`` must be picklable."""
    starts = range(0, len(files), FILES_PER_TASK)
    with show_progress(description, len(files)) as update_progress:
        results = run_tasks(partial(function, files[start : start + FILES_PER_TASK]) for start in starts)
        for start, result in zip(starts, results, strict=True):
            yield result
            update_progress(min(start + FILES_PER_TASK, len(files)))
