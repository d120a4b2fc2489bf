"""Formats numbers and tables as text, and shows progress on stderr."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from segcore.errors import format_count

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10
NON_TERMINAL_WIDTH = 200


def create_console(**options: Any) -> Console:
    """Return a Rich console that prints text literally, because class, file and run names may look like markup."""
    new_console = Console(markup=False, highlight=False, emoji=False, **options)
    if not new_console.is_terminal:
        new_console.width = NON_TERMINAL_WIDTH
    return new_console


console = create_console(stderr=True)


def log_table(table: Table) -> None:
    """Log ``table`` as plain text, at the INFO level."""
    plain_console = create_console(color_system=None)
    plain_console.width = console.width
    with plain_console.capture() as capture:
        plain_console.print(table)
    logger.info(capture.get().rstrip("\n"))


def format_percent(fraction: float | None) -> str:
    """Format 0.953 as ``95.3``, without a percent sign."""
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def format_ratio(ratio: float | None) -> str:
    """Format a ratio as its deviation from 1, such as ``+5.0%`` for 1.05."""
    return "-" if ratio is None else f"{ratio - 1:+.1%}"


def format_pixels(distance: float | None) -> str:
    return "-" if distance is None else f"{distance:.1f} px"


def format_interval(interval: Sequence[float] | None) -> str:
    """Format ``[0.9, 0.95]`` as ``90.0 to 95.0``."""
    return " to ".join(map(format_percent, interval)) if interval else "-"


def format_duration(seconds: float) -> str:
    """Format a duration as ``H:MM:SS``."""
    return str(timedelta(seconds=round(seconds)))


def format_score_summary(summary: Mapping[str, Any]) -> str:
    """Return one line with the main scores of ``summary``, a result of ``compute_metrics``.

    With two classes, the positive class comes first, because the background scores high for almost any model.
    """
    overall = f"mIoU {format_percent(summary['miou'])}, pixel accuracy {format_percent(summary['pixel_accuracy'])}"
    positive_class_name = summary["object"]
    if not positive_class_name:
        return overall
    iou = format_percent(summary["per_class_iou"][positive_class_name])
    dice = format_percent(summary["per_class_f1"][positive_class_name])
    return f"{positive_class_name} IoU {iou}, Dice {dice}; {overall}"


def format_estimate(scores: Mapping[str, Any], key: str) -> str:
    """Format ``scores[key]`` with the interval in ``scores[f"{key}_interval"]``, as ``92.0 (90.0 to 95.0)``."""
    interval = scores[f"{key}_interval"]
    value = format_percent(scores[key])
    return f"{value} ({format_interval(interval)})" if interval else value


def is_mostly_empty(summary: Mapping[str, Any], image_count: int) -> bool:
    """Return whether most images of an evaluation have no true object, so that pixel scores are uninformative."""
    return 2 * summary["images_without_objects"] > image_count


def format_evaluation_headline(summary: Mapping[str, Any]) -> str:
    """Return one line with the main scores of ``summary``, a result of ``segcore.evaluate``."""
    if not is_mostly_empty(summary, summary["images"]):
        return format_score_summary(summary)
    if len(summary["objects"]) > 1:
        return f"Mean object F1 {format_percent(summary['mean_object_f1'])}; {format_score_summary(summary)}"
    ((class_name, rates),) = summary["image_detection"].items()
    detected_count = round((rates["detection_rate"] or 0) * rates["positive_images"])
    false_alarm_count = round(rates["false_alarm_rate"] * rates["negative_images"])
    return (
        f"{class_name}: detected in {detected_count:,} of {format_count(rates['positive_images'], 'image')}, "
        f"with false alarms in {false_alarm_count:,} of {rates['negative_images']:,} others; "
        f"object F1 {format_percent(summary['mean_object_f1'])}"
    )


def build_table(header: Sequence[str], rows: Iterable[Sequence[str]], footer: Sequence[str] = ()) -> Table:
    """Return a borderless table whose first column is left-aligned, and whose other columns are right-aligned."""
    table = Table(box=None, header_style="bold", padding=(0, 1))
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index == 0 else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if footer:
        table.add_row(*footer, style="bold")
    return table


# Each column has a title, the summary's keys for the per-class values and for their mean, and a formatter.
_SCORE_COLUMNS = (
    ("IoU", "per_class_iou", "miou", format_percent),
    ("precision", "per_class_precision", "mean_precision", format_percent),
    ("recall", "per_class_recall", "mean_recall", format_percent),
    ("F1/Dice", "per_class_f1", "mean_f1", format_percent),
    ("area error", "per_class_area_ratio", None, format_ratio),
    ("boundary IoU", "per_class_boundary_iou", "mean_boundary_iou", format_percent),
    ("HD95", "per_class_hd95", "mean_hd95", format_pixels),
)


def build_class_score_table(summary: Mapping[str, Any]) -> Table:
    """Return a table of the per-class scores in ``summary``, with the boundary metrics if it has them."""
    header = ["class"]
    rows = {class_name: [class_name] for class_name in summary["per_class_iou"]}
    footer = ["mean"]
    for title, class_key, mean_key, format_value in _SCORE_COLUMNS:
        if class_key not in summary:
            continue
        header.append(title)
        for class_name, row in rows.items():
            row.append(format_value(summary[class_key][class_name]))
        footer.append(format_value(summary[mean_key]) if mean_key else "")
    return build_table(header, rows.values(), footer)


@contextmanager
def show_progress(
    label: str, total: int, get_cumulative_cost: Callable[[int], float] = float, enabled: bool = True
) -> Iterator[Callable[..., None]]:
    """Show progress and the remaining time, as a live bar in a terminal and as periodic log lines otherwise.

    Args:
        label: The name of the task.
        total: The number of items.
        get_cumulative_cost: Maps ``n`` to the cost of the first ``n`` items, in any unit. By default, costs are equal.
        enabled: Whether to show anything.

    Yields:
        The function ``update(completed_count, note="")``, which shows ``note`` after the remaining time.
    """
    enabled = enabled and logger.isEnabledFor(logging.INFO)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[status]}", markup=False),
    )
    progress_bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    task_id = progress_bar.add_task(label, total=total, status="")
    # The rate is measured from the first update, which excludes startup time, and again if the count moves backward.
    start_count: int | None = None
    start_time = 0.0
    last_log_time = 0.0

    def update(completed_count: int, note: str = "") -> None:
        nonlocal start_count, start_time, last_log_time
        now = time.monotonic()
        if start_count is None or completed_count < start_count:
            start_count = completed_count
            start_time = now
            last_log_time = now
        if completed_count == start_count or not enabled:
            return
        completed_cost = get_cumulative_cost(completed_count)
        seconds_per_cost = (now - start_time) / (completed_cost - get_cumulative_cost(start_count))
        remaining_seconds = seconds_per_cost * (get_cumulative_cost(total) - completed_cost)
        status = f"{completed_count}/{total}, {format_duration(remaining_seconds)} left  {note}".rstrip()
        progress_bar.update(task_id, completed=completed_count, status=status)
        if not console.is_terminal and now - last_log_time >= LOG_INTERVAL_SECONDS:
            logger.info(f"{label} {status}")
            last_log_time = now

    with progress_bar if console.is_terminal and enabled else nullcontext():
        yield update
