"""Applies a function to work items on Ray Data, with one copy of a model on each worker."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.data

from segcore.cluster.autoscaling import request_placements
from segcore.cluster.placement import Placement
from segcore.cluster.serialization import register_code_by_value
from segcore.cluster.session import initialize_worker
from segcore.cluster.wait_logger import ResourceWaitLogger
from segcore.config.schema import Config
from segcore.errors import Failure, SegcoreError, summarize_error
from segcore.inference.segmenter import Segmenter
from segcore.runtime.device import activate_device, select_precision
from segcore.runtime.memory import disable_malloc_trimming

logger = logging.getLogger(__name__)


class _ModelActor:
    """Holds the model on one worker.

    Args:
        payload_refs: One object reference, to the pickled segmenter and function. It is wrapped in a list because Ray
            resolves references that are passed directly.
        placement: The worker's resources.
        precision: The ``precision`` setting, which is resolved for the worker's device.
    """

    def __init__(self, payload_refs: list[Any], placement: Placement, precision: str) -> None:
        initialize_worker()
        disable_malloc_trimming()
        segmenter, self._function = ray.cloudpickle.loads(ray.get(payload_refs[0]))
        device = placement.configure_worker()
        activate_device(device)
        segmenter.precision = select_precision(precision, device)
        self._segmenter = segmenter.to(device)

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            result = self._function(self._segmenter, ray.cloudpickle.loads(row["item"]))
        except SegcoreError as error:  # If it were raised, Ray would wrap its message in a traceback.
            result = error
        return {"result": ray.cloudpickle.dumps(result)}


def map_on_ray[Item, Result](
    segmenter: Segmenter, function: Callable[[Segmenter, Item], Result], items: Sequence[Item], config: Config
) -> Iterator[Result]:
    """Yield ``function(segmenter, item)`` for each item, in any order.

    Args:
        segmenter: The model, on the CPU.
        function: An idempotent function, because Ray repeats the items of a lost worker.
        items: The picklable work items. There must be at least one.
        config: The ``workers``, ``device``, ``cpus``, ``gpus``, ``precision`` and ``max_failures`` to use.

    Raises:
        Failure: A worker failed more than ``max_failures`` times.
    """
    with request_placements([config]) as (placement,):
        max_actor_count = min(placement.max_workers, len(items))
        min_actor_count = min(placement.min_workers, max_actor_count)
        logger.info(f"On Ray Data: {placement}")
        yield from map_on_actors(segmenter, function, items, config, placement, (min_actor_count, max_actor_count))


def map_on_actors[Item, Result](
    segmenter: Segmenter,
    function: Callable[[Segmenter, Item], Result],
    items: Sequence[Item],
    config: Config,
    placement: Placement,
    actor_count_range: tuple[int, int],
) -> Iterator[Result]:
    """Do the work of ``map_on_ray`` for a caller that has already requested ``placement``."""
    for module_class in {type(module) for module in segmenter.modules()}:
        register_code_by_value(module_class)
    _mute_ray_data()
    min_actor_count, max_actor_count = actor_count_range
    payload_ref = ray.put(ray.cloudpickle.dumps((segmenter, function)))
    pickled_items = [ray.cloudpickle.dumps(item) for item in items]
    dataset = ray.data.from_items(pickled_items, override_num_blocks=len(items)).map(
        _ModelActor,
        fn_constructor_args=([payload_ref], placement, config.precision),
        compute=ray.data.ActorPoolStrategy(
            min_size=min_actor_count, max_size=max_actor_count, max_tasks_in_flight_per_actor=2
        ),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        label_selector=placement.label_selector,
        # By default Ray restarts an actor indefinitely, even if the same image crashes it every time. Task retries
        # stay unlimited, because a lost node consumes several within a second.
        max_restarts=config.max_failures,
    )
    ResourceWaitLogger.from_placement(placement)  # This logs one message if the resources are not free.
    return _iter_results(dataset)


def _mute_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # Passing max_restarts to `map` triggers this warning, and there is no other way to set it.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")


def _iter_results(dataset: Any) -> Iterator[Any]:
    try:
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(ray.cloudpickle.loads, batch["result"]):
                if isinstance(result, SegcoreError):
                    raise result
                yield result
    except ray.exceptions.RayError as error:
        raise Failure(
            f"A worker failed repeatedly ({summarize_error(error)}). An image may need more memory than the worker "
            "has. The finished outputs are kept, so run the same command again to resume."
        ) from error
