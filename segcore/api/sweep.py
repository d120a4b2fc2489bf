"""The public function ``segcore.sweep``."""

import os
from typing import Any, Literal, overload

from segcore.sweeps.dry_run import DryRunResult
from segcore.sweeps.report_schema import SweepReport
from segcore.sweeps.runner import run_sweep

BaseSettings = str | os.PathLike[str] | None


@overload
def sweep(base: BaseSettings = None, /, *, dry_run: Literal[False] = False, **settings: Any) -> SweepReport: ...
@overload
def sweep(base: BaseSettings = None, /, *, dry_run: Literal[True], **settings: Any) -> DryRunResult: ...
@overload
def sweep(base: BaseSettings = None, /, *, dry_run: bool, **settings: Any) -> SweepReport | DryRunResult: ...
def sweep(base: BaseSettings = None, /, *, dry_run: bool = False, **settings: Any) -> SweepReport | DryRunResult:
    """Train every combination of settings on Ray, and test whether their scores differ significantly.

    If a sweep with the same ``name`` exists, only its unfinished and new trials run.

    Args:
        base: A preset name or a YAML file, which ``settings`` override.
        dry_run: Whether to only list the trials.
        **settings: The settings of ``segcore.train``. A list or a ``range`` is swept, and a string such as
            ``"1e-4..1e-2"`` starts a random search with ``trials`` samples. ``together`` is a list of dicts of
            settings that vary as one unit. See docs/sweeps.md.

    Returns:
        The report that ``segcore sweep --json`` prints, or the planned trials if ``dry_run`` is set. A trial that
        fails or diverges raises no exception, and is listed under its group's ``failed`` or ``diverged``.

    Raises:
        UserError: A setting is invalid, or conflicts with the stored sweep of the same name.
        Interrupted: The process received SIGINT or SIGTERM. The same call resumes the sweep.

    Example:
        >>> result = segcore.sweep(data="shards/", model=["unet", "dssc-unet"], seed=range(5), name="study")
        >>> print(result["verdict"])
    """
    return run_sweep(base, settings, dry_run)
