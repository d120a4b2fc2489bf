"""Runs the training step eagerly, or as a CUDA graph that has been verified against an eager step."""

import logging
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from segcore.errors import summarize_error
from segcore.runtime import cuda_graph
from segcore.runtime.device import seed_generator
from segcore.training.dataloader import Batch
from segcore.training.optimizers import OptimizerContainer

logger = logging.getLogger(__name__)

# These bound the relative difference between a replay and an eager step. The forward pass is nearly deterministic.
# Backward kernels sum in a nondeterministic order, and Muon and Adam amplify that noise wherever a gradient is small.
LOSS_TOLERANCE = 1e-3
UPDATE_TOLERANCES = {"parameters": 0.5, "buffers": 0.1, "optimizer state": 0.1}

StepFunction = Callable[[Batch], Tensor]


class CaptureError(Exception):
    """A graph of the step would not compute what the eager step computes."""


@dataclass(frozen=True)
class _CapturedGraph:
    """A recorded step. Each ``replay`` reads the static buffers ``inputs``, and overwrites ``loss``."""

    replay: Callable[[], None]
    inputs: Batch
    loss: Tensor


class StepRunner:
    """Runs each training step, either eagerly or by replaying a CUDA graph.

    The first step with new input shapes is eager: it creates the optimizers' state, and lets cuDNN search and
    ``torch.compile`` compile. The second is captured and verified, and later ones are replays. Only one graph exists
    at a time, because each holds the memory of its activations.

    Args:
        step_function: A function that takes a batch, updates the model in place and returns the loss.
        modules: The network, and the loss if it is a module.
        optimizers: The optimizers that ``step_function`` calls.
        device: The device that the step runs on.
        should_capture: Whether to capture graphs. A failed capture sets it to False.
        has_custom_code: Whether the step runs code that may synchronize with the GPU or use a CPU random generator.
    """

    def __init__(
        self,
        step_function: StepFunction,
        modules: Sequence[nn.Module],
        optimizers: OptimizerContainer,
        device: torch.device,
        should_capture: bool,
        has_custom_code: bool,
    ) -> None:
        self.should_capture = should_capture
        self._step_function = step_function
        self._modules = nn.ModuleList(modules)
        self._optimizers = optimizers
        self._device = device
        self._has_custom_code = has_custom_code
        self._graph: _CapturedGraph | None = None
        self._shapes: list[torch.Size] = []

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def release_graph(self) -> None:
        """Free the graph's memory. The next step is eager, and the one after it is captured again."""
        if self._graph:
            self._graph = None
            torch.cuda.empty_cache()
        self._shapes = []

    def __call__(self, batch: Batch, seed: int) -> Tensor:
        """Run one step on a batch that is on the device. The returned loss is valid until the next call."""
        shapes = [tensor.shape for tensor in batch.tensors]
        if shapes != self._shapes:
            self.release_graph()
            self._shapes = shapes
        elif self._graph:
            return self._replay(self._graph, batch, seed)
        elif self.should_capture:
            with cuda_graph.use_side_stream(self._device):
                return self._capture_and_verify(batch, seed)
        return self._run_eagerly(batch, seed)

    def _run_eagerly(self, batch: Batch, seed: int) -> Tensor:
        seed_generator(self._device, seed)
        return self._step_function(batch)

    def _replay(self, graph: _CapturedGraph, batch: Batch, seed: int) -> Tensor:
        for buffer, tensor in zip(graph.inputs.tensors, batch.tensors, strict=True):
            buffer.copy_(tensor)
        seed_generator(self._device, seed)
        graph.replay()
        return graph.loss

    def _capture_and_verify(self, batch: Batch, seed: int) -> Tensor:
        """Run the step eagerly, then capture and replay it from the same state. The eager result is always kept."""
        groups = self._get_state_tensors()
        tensors = [tensor for group in groups.values() for tensor in group]
        before = _clone_tensors(tensors)
        host_state = self._get_host_state()
        with self._record_synchronizations() as synchronizations:
            loss = self._run_eagerly(batch, seed)
        after = _clone_tensors(tensors)
        was_skipped = all(torch.equal(before[parameter], parameter) for parameter in groups["parameters"])
        if was_skipped or not loss.isfinite():  # After an fp16 overflow, for example, there is no update to compare.
            return loss
        try:
            if synchronizations:
                raise CaptureError("it reads a GPU value on the CPU")
            self._check_host_state_unchanged(host_state)
            graph = self._record_graph(batch)
            _restore_tensors(before)
            replay_loss = self._replay(graph, batch, seed)
            if not torch.isclose(replay_loss, loss, rtol=LOSS_TOLERANCE):
                raise CaptureError(f"the graph's loss is {replay_loss:.5g} and the eager loss is {loss:.5g}")
            for name, group in groups.items():
                difference = _compute_relative_difference(group, before, after)
                if not difference <= UPDATE_TOLERANCES[name]:  # This form also rejects NaN.
                    raise CaptureError(f"the graph's update of the {name} differs by {difference:.0%}")
            self._graph = graph
        except Exception as error:  # The step has just run eagerly, so only the capture can be the cause.
            reason = str(error) if isinstance(error, CaptureError) else summarize_error(error)
            logger.warning(f"The training step cannot run as a CUDA graph: {reason}. Continuing eagerly.")
            self.should_capture = False
            self._modules.zero_grad()
        _restore_tensors(after)
        return loss

    def _record_graph(self, batch: Batch) -> _CapturedGraph:
        inputs = batch.map(torch.clone)
        replay, loss = cuda_graph.record_graph(lambda: self._step_function(inputs))
        return _CapturedGraph(replay, inputs, loss)

    def _check_host_state_unchanged(self, previous_state: dict[str, object]) -> None:
        for name, value in self._get_host_state().items():
            if previous_state.get(name) != value:
                raise CaptureError(f"it changes {name}, which a graph would keep constant")

    def _get_state_tensors(self) -> dict[str, list[Tensor]]:
        """Return every tensor that a step may update in place."""
        return {
            "parameters": [parameter for parameter in self._modules.parameters() if parameter.requires_grad],
            "buffers": list(self._modules.buffers()),
            "optimizer state": self._optimizers.get_state_tensors(),
        }

    def _get_host_state(self) -> dict[str, object]:
        """Return the Python state that a step can read but a replay cannot. Tensors are represented by address."""
        state: dict[str, object] = {"the set of optimized parameters": len(self._optimizers.get_state_tensors())}
        for index, module in enumerate(self._modules.modules()):
            for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
                if isinstance(value, Tensor | int | float):
                    key = f"{type(module).__name__}.{name} in module {index}"
                    state[key] = value.data_ptr() if isinstance(value, Tensor) else repr(value)
        if self._has_custom_code:
            state["the state of Python's random generator"] = random.getstate()
            state["the state of NumPy's random generator"] = repr(np.random.get_state())
            if self._device.type != "cpu":
                state["the state of PyTorch's CPU generator"] = torch.get_rng_state().tolist()
        return state

    @contextmanager
    def _record_synchronizations(self) -> Iterator[list[str]]:
        """Yield a list that receives PyTorch's warnings of synchronizing calls, any of which would abort a capture."""
        messages: list[str] = []
        if not (self._has_custom_code and self._device.type == "cuda"):
            yield messages
            return
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield messages
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        for warning in caught_warnings or ():
            if "called a synchronizing" in str(warning.message):
                messages.append(str(warning.message))


def _clone_tensors(tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    return {tensor: tensor.detach().clone() for tensor in tensors}


@torch.no_grad()
def _restore_tensors(clones: dict[Tensor, Tensor]) -> None:
    for tensor, clone in clones.items():
        tensor.copy_(clone)


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])


@torch.no_grad()
def _compute_relative_difference(
    tensors: Sequence[Tensor], before: dict[Tensor, Tensor], expected: dict[Tensor, Tensor]
) -> float:
    """Return ``|tensors - expected| / |expected - before|`` over the floating-point tensors, without step counters."""
    tensors = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim]
    if not tensors:
        return 0.0
    actual_values = _flatten_tensors(tensors)
    initial_values = _flatten_tensors(before[tensor] for tensor in tensors)
    expected_values = _flatten_tensors(expected[tensor] for tensor in tensors)
    # `actual_values` is not checked here, so a NaN that only the replay produces makes the result NaN.
    is_comparable = initial_values.isfinite() & expected_values.isfinite()
    error_norm = (actual_values - expected_values).where(is_comparable, 0).norm()
    update_norm = (expected_values - initial_values).where(is_comparable, 0).norm()
    return float(error_norm / update_norm.clamp(min=1e-30))
