"""Draws charts with matplotlib's object-oriented API, which leaves pyplot's global state unchanged."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from segcore.render.fonts import find_font_file

FIGURE_DPI = 110
MAX_MATRIX_SIDE_INCHES = 24
MAX_ANNOTATED_CLASS_COUNT = 40
MIN_ANNOTATED_PERCENTAGE = 0.5
DARK_CELL_PERCENTAGE = 55  # A confusion matrix cell above this value is dark enough to need white text.


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, which matplotlib would interpret as the delimiters of a formula."""
    return text.replace("$", r"\$")


def encode_figure_png(figure: Figure) -> bytes:
    """Render ``figure`` as a PNG, using for each text an installed font that has its characters."""
    for text in figure.findobj(Text):
        # Negative tick labels contain a Unicode minus sign, which the default font has.
        if font_file := find_font_file([text.get_text().replace("\N{MINUS SIGN}", "")]):
            text.get_fontproperties().set_file(font_file)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A glyph that no font has is drawn as a box.
        figure.savefig(buffer, format="png", dpi=FIGURE_DPI, bbox_inches="tight")
    return buffer.getvalue()


def plot_confusion_matrix(matrix: Sequence[Sequence[int]], class_names: Sequence[str]) -> bytes:
    """Return a PNG of ``matrix``, with each row (true class) normalized to 100%."""
    counts = np.array(matrix)
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    class_count = len(class_names)
    side_inches = min(3 + 0.33 * class_count, MAX_MATRIX_SIDE_INCHES)
    figure = Figure((side_inches, side_inches))
    axes = figure.subplots()
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    tick_labels = [escape_mathtext(name) for name in class_names]
    axes.set_xticks(range(class_count), tick_labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(class_count), tick_labels)
    axes.set(xlabel="predicted", ylabel="true", title="% of each true class's pixels")
    if class_count <= MAX_ANNOTATED_CLASS_COUNT:
        for row, column in np.argwhere(percentages >= MIN_ANNOTATED_PERCENTAGE).tolist():
            percentage = percentages[row, column]
            color = "white" if percentage > DARK_CELL_PERCENTAGE else "black"
            axes.text(column, row, f"{percentage:.0f}", ha="center", va="center", size=8, color=color)
    return encode_figure_png(figure)


def plot_learning_curve(history: Sequence[Mapping[str, float]]) -> bytes:
    """Return a PNG of the ``val_miou`` and ``train_loss`` in the rows of ``history``, by step."""
    figure = Figure((4.4, 4.2), layout="constrained")
    miou_axes, loss_axes = figure.subplots(2, sharex=True)
    _plot_metric(miou_axes, history, "val_miou", title="val mIoU (%)", scale=100, marker="o")
    _plot_metric(loss_axes, history, "train_loss", title="training loss", scale=1, marker="")
    loss_axes.set_xlabel("step")
    return encode_figure_png(figure)


def plot_detection_curve(point: Mapping[str, Any]) -> bytes:
    """Return a PNG of the detection rate by false alarm rate. ``point`` is the ``operating_point`` of an evaluation."""
    figure = Figure((4.8, 4.2), layout="constrained")
    axes = apply_axes_style(figure.subplots())
    limit = 100 * point["max_false_alarm_rate"]
    false_alarm_rates = [100 * entry["false_alarm_rate"] for entry in point["curve"]]
    detection_rates = [100 * entry["detection_rate"] for entry in point["curve"]]
    split = point["selected_on"]
    axes.step(
        [*false_alarm_rates, 100], [*detection_rates, detection_rates[-1]], where="post", label=f"best on {split}"
    )
    axes.axvline(limit, color="gray", linestyle="--", label=f"limit, {limit:g}%")
    for rates, name, style in ((point["val"], split, "oC1"), (point["test"], "test", "DC2")):
        if rates and rates["positive_images"] and rates["negative_images"]:
            false_alarm_rates.append(100 * rates["false_alarm_rate"])
            axes.plot(false_alarm_rates[-1], 100 * rates["detection_rate"], style, label=f"selected point on {name}")
    max_rate = min(max(1.2 * max(false_alarm_rates), 2 * limit, 5), 100)
    axes.set(
        xlabel="false alarm rate (%)", ylabel="detection rate (%)", xlim=(-0.03 * max_rate, max_rate), ylim=(-3, 103)
    )
    axes.legend(loc="lower right")
    return encode_figure_png(figure)


def _plot_metric(
    axes: Axes, history: Sequence[Mapping[str, float]], key: str, *, title: str, scale: float, marker: str
) -> None:
    rows = [row for row in history if key in row]
    axes.plot([row["step"] for row in rows], [scale * row[key] for row in rows], marker=marker, markersize=4)
    apply_axes_style(axes).set_title(title, loc="left", size=11)


def apply_axes_style(axes: Axes) -> Axes:
    """Give ``axes`` a light grid and no top or right spine, and return it."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes
