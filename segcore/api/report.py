"""The public function ``segcore.report``."""

from segcore.api.load import load
from segcore.inference.trained_model import TrainedModel
from segcore.models import ModelFactory
from segcore.runs.run import Run
from segcore.runs.sweep import Sweep
from segcore.storage import StoragePathLike, parse_storage_path
from segcore.sweeps.optional_metrics import write_optional_metrics
from segcore.sweeps.report import write_report
from segcore.sweeps.report_schema import SweepReport


def report(
    sweep: StoragePathLike,
    *,
    boundaries: bool = False,
    objects: bool = False,
    model: str | ModelFactory | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> SweepReport:
    """Write the report of a finished or running sweep to ``<sweep>/report``.

    Args:
        sweep: The sweep's directory, ``<storage>/<name>``.
        boundaries: Whether to also compare the validation boundary IoU of the final weights. Each finished trial is
            scored once, and later reports reuse its score.
        objects: Whether to also compare their object F1, detection rate and false alarm rate, likewise. The remaining
            arguments apply only to these two kinds of scoring.
        model: The class or ``"FILE.py:NAME"`` of the custom model, if the sweep trained one.
        device: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
        precision: ``"auto"``, ``"fp32"``, ``"bf16"`` or ``"fp16"``.

    Returns:
        The content of ``report.json``, which ``segcore report --json`` prints.

    Raises:
        UserError: ``sweep`` is not a sweep, or trials must be scored and the dataset has changed since training.

    Example:
        >>> result = segcore.report("runs/study")
        >>> print(result["verdict"])
    """

    def load_final_weights(run: Run) -> TrainedModel:
        return load(run.directory, weights="latest", model=model, device=device, precision=precision)

    stored_sweep = Sweep(parse_storage_path(sweep))
    if boundaries or objects:
        write_optional_metrics(stored_sweep, load_final_weights, boundaries=boundaries, objects=objects)
    return write_report(stored_sweep)
