"""Applies a model to work items, either in the current process or on Ray Data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from segcore.config.schema import Config
from segcore.execution.executor import should_use_ray
from segcore.inference.segmenter import Segmenter
from segcore.runtime.device import activate_device, select_device, select_precision


@dataclass(frozen=True)
class ModelRunner:
    """Uses the device, the precision and the workers of ``config``. ``on_ray`` is the argument of ``segcore.train``."""

    config: Config
    on_ray: bool

    def map[Item, Result](
        self, segmenter: Segmenter, function: Callable[[Segmenter, Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield ``function(segmenter, item)`` for each item, in any order. ``segmenter`` must be on the CPU."""
        if not items:
            return
        if should_use_ray(self.config, self.on_ray):
            from segcore.cluster.model_pool import map_on_ray

            yield from map_on_ray(segmenter, function, items, self.config)
            return

        with move_to_device(segmenter, self.config):
            for item in items:
                yield function(segmenter, item)


@contextmanager
def move_to_device(segmenter: Segmenter, config: Config) -> Iterator[None]:
    """Give ``segmenter`` the device and the precision of ``config``. On exit, move it to the CPU to free the GPU."""
    device = select_device(config.device)
    activate_device(device)
    segmenter.precision = select_precision(config.precision, device)
    segmenter.to(device)
    try:
        yield
    finally:
        segmenter.cpu()
