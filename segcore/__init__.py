"""Train and compare semantic segmentation models.

The public names are imported on first use, so that ``import segcore`` and ``segcore --help`` do not import PyTorch.

Example:
    >>> import segcore
    >>> result = segcore.train(data="photos/", minutes=5)
    >>> labels = segcore.load(result["run"]).predict("new.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from segcore.errors import Failure, Interrupted, UserError
from segcore.render.log_handler import configure_logger

__version__ = "0.5.0"

# A new public name goes into `__all__`, `_MODULE_BY_NAME` and the imports under `TYPE_CHECKING`.
__all__ = [
    "CompareResult",
    "DatasetSummary",
    "DistillResult",
    "DryRunResult",
    "EvaluateResult",
    "ExportResult",
    "Failure",
    "Interrupted",
    "PredictResult",
    "RunListing",
    "SweepReport",
    "TrainResult",
    "TrainedModel",
    "UserError",
    "compare",
    "distill",
    "evaluate",
    "export",
    "inspect",
    "list_runs",
    "load",
    "models",
    "predict",
    "prepare",
    "report",
    "sweep",
    "train",
]

_MODULE_BY_NAME = {
    "compare": "segcore.api.compare",
    "distill": "segcore.api.distill",
    "evaluate": "segcore.api.evaluate",
    "export": "segcore.api.export",
    "inspect": "segcore.api.inspect",
    "list_runs": "segcore.api.list_runs",
    "load": "segcore.api.load",
    "predict": "segcore.api.predict",
    "prepare": "segcore.api.prepare",
    "report": "segcore.api.report",
    "sweep": "segcore.api.sweep",
    "train": "segcore.api.train",
    "CompareResult": "segcore.evaluation.result_types",
    "DatasetSummary": "segcore.data.inspection",
    "DistillResult": "segcore.distillation.distill",
    "DryRunResult": "segcore.sweeps.dry_run",
    "EvaluateResult": "segcore.evaluation.result_types",
    "ExportResult": "segcore.inference.result_types",
    "PredictResult": "segcore.inference.result_types",
    "RunListing": "segcore.runs.listing",
    "SweepReport": "segcore.sweeps.report_schema",
    "TrainedModel": "segcore.inference.trained_model",
    "TrainResult": "segcore.execution.train_result",
}

if TYPE_CHECKING:
    from segcore import models
    from segcore.api.compare import compare
    from segcore.api.distill import distill
    from segcore.api.evaluate import evaluate
    from segcore.api.export import export
    from segcore.api.inspect import inspect
    from segcore.api.list_runs import list_runs
    from segcore.api.load import load
    from segcore.api.predict import predict
    from segcore.api.prepare import prepare
    from segcore.api.report import report
    from segcore.api.sweep import sweep
    from segcore.api.train import train
    from segcore.data.inspection import DatasetSummary
    from segcore.distillation.distill import DistillResult
    from segcore.evaluation.result_types import CompareResult, EvaluateResult
    from segcore.execution.train_result import TrainResult
    from segcore.inference.result_types import ExportResult, PredictResult
    from segcore.inference.trained_model import TrainedModel
    from segcore.runs.listing import RunListing
    from segcore.sweeps.dry_run import DryRunResult
    from segcore.sweeps.report_schema import SweepReport
else:
    # Type checkers must not see this function, or they would accept any misspelled name.
    def __getattr__(name: str) -> object:
        if name == "models":
            return import_module("segcore.models")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'segcore' has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


configure_logger()
