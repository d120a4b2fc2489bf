"""Plots the learning curves and box plots of a sweep. Every function takes the groups sorted by rank."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from segcore.labels import Color
from segcore.render.charts import apply_axes_style, encode_figure_png, escape_mathtext
from segcore.sweeps.groups import METRIC_TITLES, TrialGroup

CURVE_TITLES = {
    "val_miou": "val mIoU (%)",
    "train_loss": "training loss",
    "val_pixel_accuracy": "val pixel accuracy (%)",
}
BOXPLOT_METRICS = ("miou", "train_miou", "boundary_iou", "pixel_accuracy", "train_pixel_accuracy")
MAX_BOXPLOT_GROUPS = 40
LEGEND_WIDTH_CHARACTERS = 100
LEGEND_HANDLE_CHARACTERS = 8
_RANK_COLORS = [to_rgb(color) for name, color in TABLEAU_COLORS.items() if name != "tab:gray"]
COLORED_GROUP_COUNT = len(_RANK_COLORS)
_FALLBACK_COLOR = (170, 175, 185)


def get_rank_color(rank_index: int) -> Color:
    """Return a distinct RGB color for each of the nine best groups, and gray for all others."""
    if rank_index >= COLORED_GROUP_COUNT:
        return _FALLBACK_COLOR
    red, green, blue = (round(255 * channel) for channel in _RANK_COLORS[rank_index])
    return red, green, blue


def _get_rank_hex_color(rank_index: int) -> str:
    return "#{:02x}{:02x}{:02x}".format(*get_rank_color(rank_index))


def plot_metric_curve(groups: Sequence[TrialGroup], metric: str) -> bytes:
    """Return a PNG of one of the ``CURVE_TITLES``, in a size that is legible on a phone."""
    figure = Figure((4.2, 3.2), layout="constrained")
    _draw_curves(figure.subplots(), groups, metric)
    return encode_figure_png(figure)


def plot_learning_curves(groups: Sequence[TrialGroup]) -> bytes:
    """Return a PNG of all ``CURVE_TITLES`` side by side, with a legend."""
    figure = Figure((11, 3.8), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(CURVE_TITLES)), CURVE_TITLES, strict=True):
        _draw_curves(axes, groups, metric)
    names = [escape_mathtext(group.name) for group in groups[:COLORED_GROUP_COUNT]]
    handles = [Line2D([], [], color=_get_rank_hex_color(rank_index)) for rank_index in range(len(names))]
    entry_width = max(map(len, names)) + LEGEND_HANDLE_CHARACTERS
    column_count = max(LEGEND_WIDTH_CHARACTERS // entry_width, 1)
    figure.legend(handles, names, loc="outside lower center", ncols=column_count, frameon=False)
    return encode_figure_png(figure)


def _draw_curves(axes: Axes, groups: Sequence[TrialGroup], metric: str) -> None:
    for rank_index in reversed(range(len(groups))):  # The best group is drawn last, on top of the others.
        _draw_group_curve(axes, groups[rank_index], rank_index, metric)
    apply_axes_style(axes).set(xlabel="step", title=CURVE_TITLES[metric])
    if metric == "train_loss":  # The axis covers only finished trials, because a diverged one would flatten the rest.
        histories = [result.history for group in groups for result in group.finished_results]
        losses = [row[metric] for history in histories for row in history if metric in row]
        axes.set_ylim(0, 1.05 * max(losses) if losses else None)


def _draw_group_curve(axes: Axes, group: TrialGroup, rank_index: int, metric: str) -> None:
    """Draw the mean and the range of the finished trials, and each other trial as a dotted line."""
    is_score = metric.startswith("val")
    scale = 100 if is_score else 1
    marker = "." if is_score else ""
    color = _get_rank_hex_color(rank_index)
    values_by_step = defaultdict(list)
    for result in group.results:
        points = [(row["step"], scale * row[metric]) for row in result.history if metric in row]
        if result.status == "finished":
            for step, value in points:
                values_by_step[step].append(value)
        elif points:
            axes.plot(*zip(*points, strict=True), ":", marker=marker, color=color, lw=1)
    if not values_by_step:
        return

    steps = sorted(values_by_step)
    step_values = [values_by_step[step] for step in steps]
    has_distinct_color = rank_index < COLORED_GROUP_COUNT
    if has_distinct_color:
        axes.fill_between(
            steps, list(map(min, step_values)), list(map(max, step_values)), color=color, alpha=0.15, lw=0
        )
    means = [np.mean(values) for values in step_values]
    axes.plot(steps, means, color=color, marker=marker, lw=1.5 if has_distinct_color else 0.7)


def plot_score_boxplots(groups: Sequence[TrialGroup]) -> bytes:
    """Return a PNG with one panel per metric and one row per group, in which each trial is a dot."""
    metrics = [metric for metric in BOXPLOT_METRICS if any(group.get_metric_values(metric) for group in groups)]
    groups = [group for group in groups if group.get_metric_values("miou")][:MAX_BOXPLOT_GROUPS]
    figure = Figure((11, 1.0 + 0.5 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for rank_index, group in enumerate(groups):
            values = 100 * np.array(group.get_metric_values(metric))
            axes.boxplot(
                values,
                positions=[rank_index],
                widths=0.6,
                orientation="horizontal",
                showfliers=False,
                medianprops={"color": "black"},
                manage_ticks=False,
            )
            jitter = np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
            axes.scatter(values, rank_index + jitter, color=_get_rank_hex_color(rank_index), s=20, zorder=3)
        axes.set_yticks(range(len(groups)), [escape_mathtext(group.name) for group in groups])
        axes.set(title=f"{METRIC_TITLES[metric]} (%)", ylim=(len(groups) - 0.5, -0.5))
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return encode_figure_png(figure)
