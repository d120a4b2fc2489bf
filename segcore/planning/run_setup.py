"""The result of configuring a new or resumed run, which the later stages of planning consume."""

from dataclasses import dataclass, field

from segcore.config.schema import ResolvedConfig
from segcore.data.resolve import PreparedDataset
from segcore.runs.run import Run, RunInfo


@dataclass(frozen=True)
class RunSetup:
    """A run with its resolved config and its dataset.

    Attributes:
        stored_info: The content of ``run.json`` if the run is resumed, or None if it is new.
        plan_reasons: The explanations of the automatic plan, for a new run.
        label_warnings: The messages of ``check_label_safety``, for a new run.
    """

    run: Run
    config: ResolvedConfig
    dataset: PreparedDataset
    stored_info: RunInfo | None = None
    plan_reasons: list[str] = field(default_factory=list)
    label_warnings: list[str] = field(default_factory=list)
