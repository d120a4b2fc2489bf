"""The Muon optimizer, computed on a few batches of matrices instead of one parameter at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from segcore.runtime.device import has_native_bf16

COLUMN_ALIGNMENT = 8  # Tensor cores need rows of a multiple of 16 bytes.
ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to the typical root mean square of Adam's.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum in which each update is approximately orthogonalized (Jordan et al., 2024).

    ``torch.optim.Muon`` takes only 2-D parameters, and computes in bf16 even on devices that emulate it slowly.

    Args:
        parameters: The weights of linear layers and convolutions.
        lr: The learning rate. It may be replaced by a tensor on the parameters' device, as a CUDA graph requires.
        momentum: The decay of the gradient's moving average.
        weight_decay: The decoupled weight decay.
        block_size: The ``optimizer.band`` setting. A layer with a multiple of ``block_size`` output channels is
            orthogonalized in blocks of that many rows.
        pad: Whether matrices of different shapes share a batch, padded with zeros. The result is the same. Padding
            trades arithmetic for kernel launches, so it is the default on every device but the CPU.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        block_size: int,
        pad: bool | None = None,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        parameters_by_key = defaultdict(list)
        for parameter in self.param_groups[0]["params"]:
            should_pad = not parameter.is_cpu if pad is None else pad
            parameters_by_key[_get_batch_key(parameter, block_size, should_pad)].append(parameter)

        self._batches: list[_MatrixBatch] = []
        self._input_views: dict[Tensor, Tensor] = {}
        self._update_views: dict[Tensor, Tensor] = {}
        for (row_count, _), batch_parameters in parameters_by_key.items():
            batch = _MatrixBatch(batch_parameters, block_size, row_count)
            self._batches.append(batch)
            self._input_views.update(batch.input_views)
            self._update_views.update(batch.update_views)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        gradients = [parameter.grad for parameter in parameters]
        velocities = [self._get_velocity(parameter) for parameter in parameters]
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, velocities, group["momentum"])
        torch._foreach_copy_([self._input_views[parameter] for parameter in parameters], gradients)
        for batch in self._batches:
            batch.compute_updates(group["lr"])
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(parameters, [self._update_views[parameter] for parameter in parameters])

    def _get_velocity(self, parameter: Tensor) -> Tensor:
        if not self.state[parameter]:
            self.state[parameter]["velocity"] = torch.zeros_like(parameter)
        return self.state[parameter]["velocity"]


def _get_matrix_shape(parameter: Tensor, block_size: int) -> tuple[int, int]:
    """Return the row count and the column count of each matrix that ``parameter`` is split into."""
    out_channels = len(parameter)
    row_count = block_size if out_channels % block_size == 0 else out_channels
    return row_count, math.prod(parameter.shape[1:])


def _get_batch_key(parameter: Tensor, block_size: int, pad: bool) -> tuple[int, int | None]:
    """Return the row count of the parameter's batch, and its column count unless the columns are padded."""
    row_count, column_count = _get_matrix_shape(parameter, block_size)
    if not pad or row_count > column_count:  # A tall matrix is transposed, which padding would prevent.
        return row_count, column_count
    for padded_row_count in (block_size // 4, block_size):
        if row_count <= padded_row_count:
            return padded_row_count, None
    return row_count, None


class _MatrixBatch:
    """Input and update buffers of shape ``[matrices, row_count, columns]``, with views in each parameter's shape.

    The padding stays zero, and zero rows and columns do not affect the Newton-Schulz iteration.
    """

    def __init__(self, parameters: Sequence[Tensor], block_size: int, row_count: int) -> None:
        shapes: list[tuple[int, int]] = []
        first_rows = {}
        for parameter in parameters:
            first_rows[parameter] = len(shapes) * row_count
            shape = _get_matrix_shape(parameter, block_size)
            matrix_count = len(parameter) // shape[0]
            shapes += [shape] * matrix_count
        column_count = max(columns for _, columns in shapes)
        if len(set(shapes)) > 1:
            column_count += -column_count % COLUMN_ALIGNMENT

        self._updates = parameters[0].new_zeros(len(shapes), row_count, column_count)
        dtype = torch.bfloat16 if has_native_bf16(self._updates.device) else torch.float32
        self._inputs = torch.zeros_like(self._updates, dtype=dtype)
        scales = [ADAM_UPDATE_RMS * max(shape) ** 0.5 for shape in shapes]
        self._scales = self._updates.new_tensor(scales).view(-1, 1, 1)

        self.input_views: dict[Tensor, Tensor] = {}
        self.update_views: dict[Tensor, Tensor] = {}
        for parameter, first_row in first_rows.items():
            self.input_views[parameter] = _get_parameter_view(self._inputs, first_row, parameter)
            self.update_views[parameter] = _get_parameter_view(self._updates, first_row, parameter)

    def compute_updates(self, lr: float | Tensor) -> None:
        self._updates.copy_(orthogonalize(self._inputs, self._scales * lr))


def _get_parameter_view(matrices: Tensor, first_row: int, parameter: Tensor) -> Tensor:
    """Return the part of ``matrices`` that starts at ``first_row``, in the channels-last layout of ``parameter``."""
    out_channels, in_channels, *kernel_size = parameter.shape
    rows = matrices.flatten(0, 1)[first_row : first_row + out_channels, : math.prod(parameter.shape[1:])]
    return rows.unflatten(1, (*kernel_size, in_channels)).movedim(-1, 1)


def orthogonalize(matrices: Tensor, scales: Tensor | None = None) -> Tensor:
    """Move the singular values of each matrix toward 1, with four steps of a quintic Newton-Schulz iteration.

    Each step multiplies ``x`` by a polynomial of its Gram matrix ``x @ x.mT``. Flattened kernels are wide, so the steps
    run on the much smaller Gram matrix, and their product is applied to ``x`` once. In bf16, rounding errors could grow
    over four steps, so the Gram matrix is recomputed after two.

    Args:
        matrices: A batch of shape ``[N, rows, columns]``.
        scales: Factors of shape ``[N, 1, 1]`` for the result. They are applied to the product, which is smaller.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    steps_per_round = (2, 2) if x.dtype == torch.bfloat16 else (4,)
    for round_number, step_count in enumerate(steps_per_round, 1):
        gram = x @ x.mT
        factor = _evaluate_polynomial(gram)
        product = factor
        for _ in range(step_count - 1):
            gram = factor @ gram @ factor
            factor = _evaluate_polynomial(gram)
            product = factor @ product
        if scales is not None and round_number == len(steps_per_round):
            product.mul_(scales)
        x = product @ x
    return x.mT if is_tall else x


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return ``a * I + b * gram + c * gram @ gram``, for the Newton-Schulz coefficients ``a``, ``b`` and ``c``."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result
