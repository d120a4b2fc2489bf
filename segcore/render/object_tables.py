"""Formats object scores and image detection rates as tables of text, for both the terminal and the HTML page."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from segcore.render.terminal import format_estimate, format_interval, format_percent

_DETECTION_HEADER = ("detection rate", "false alarm rate", "images with objects", "images without")
_INTERVAL_CAPTION = "Scores are percentages, with 95% confidence intervals in parentheses."
_DIFFERENCE_TITLES = {
    "precision": "object precision",
    "recall": "object recall",
    "f1": "object F1",
    "detection_rate": "detection rate",
    "false_alarm_rate": "false alarm rate",
}


class TextTable(NamedTuple):
    """A table whose first column names the rows, and whose ``caption`` defines its terms."""

    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str


def build_object_tables(summary: Mapping[str, Any]) -> list[TextTable]:
    """Return the tables of ``summary``, a result of ``segcore.evaluate``, that have at least one row."""
    tables = [build_detection_table(summary), build_matching_table(summary), _build_size_table(summary)]
    return [table for table in tables if table.rows]


def build_detection_table(summary: Mapping[str, Any]) -> TextTable:
    rows = [[class_name, *_format_rates(rates)] for class_name, rates in summary["image_detection"].items()]
    caption = (
        "An image has an alarm if an object of the class is predicted anywhere in it. The detection rate is the share "
        "of the images with such an object that have an alarm, and the false alarm rate is the share of the other "
        f"images that have one. {_INTERVAL_CAPTION}"
    )
    return TextTable("Detection by image", ["class", *_DETECTION_HEADER], rows, caption)


def build_matching_table(summary: Mapping[str, Any]) -> TextTable:
    rows = []
    for class_name, scores in summary["objects"].items():
        estimates = [format_estimate(scores, key) for key in ("precision", "recall", "f1")]
        counts = [f"{scores[key]:,}" for key in ("true_objects", "predicted_objects", "matched_objects")]
        rows.append([class_name, *estimates, *counts])
    caption = (
        "An object is a connected region of one class. A predicted object matches one true object if their "
        f"intersection is at least {summary['object_match_iou']:.0%} of their union. Precision is the share of the "
        "predicted objects that match, recall is the share of the true objects that match, and F1 is their harmonic "
        f"mean. {_INTERVAL_CAPTION}"
    )
    return TextTable("Objects", ["class", "precision", "recall", "F1", "true", "predicted", "matched"], rows, caption)


def _build_size_table(summary: Mapping[str, Any]) -> TextTable:
    rows = []
    for class_name, scores in summary["objects"].items():
        for size_bin in scores["recall_by_size"]:
            if size_bin["true_objects"]:
                upper_bound = f"to {size_bin['max_area']:,}" if size_bin["max_area"] else "or more"
                areas = f"{size_bin['min_area']:,} {upper_bound}"
                rows.append([class_name, areas, format_estimate(size_bin, "recall"), f"{size_bin['true_objects']:,}"])
    caption = "Each row has the true objects within one range of areas."
    return TextTable("Object recall by size", ["class", "area in pixels", "recall", "true objects"], rows, caption)


def build_operating_point_table(point: Mapping[str, Any]) -> TextTable:
    rows = [[f"{point['selected_on']} (optimistic)", *_format_rates(point["val"])]]
    if point["test"]:
        rows.append(["test", *_format_rates(point["test"])])
    title = f"Operating point: threshold {point['threshold']:g}, minimum area {point['min_area']:,} px"
    caption = (
        f"This point has the highest detection rate on {point['selected_on']} with a false alarm rate of at most "
        f"{100 * point['max_false_alarm_rate']:g}%. An image has an alarm if any object is predicted in it. "
        f"{_INTERVAL_CAPTION}"
    )
    return TextTable(title, ["split", *_DETECTION_HEADER], rows, caption)


def build_difference_table(pair: Mapping[str, Any], include_detection: bool) -> TextTable:
    """Return the differences in ``pair``, an entry of the ``comparisons`` of ``segcore.compare``."""
    keys = [key for key in _DIFFERENCE_TITLES if include_detection or not key.endswith("_rate")]
    rows = []
    for class_name, object_differences in pair["objects"].items():
        differences = object_differences | pair["image_detection"][class_name]
        rows.append([class_name, *(_format_difference(differences[key]) for key in keys)])
    caption = "Parentheses have the 95% interval. A difference is significant if its interval excludes 0."
    return TextTable("Objects, A - B", ["class", *(_DIFFERENCE_TITLES[key] for key in keys)], rows, caption)


def describe_decoding(summary: Mapping[str, Any]) -> str | None:
    """Return a sentence with the ``threshold`` and ``min_area`` of a result, or None if it has neither."""
    settings = []
    if summary["threshold"] is not None:
        settings.append(f"a probability threshold of {summary['threshold']:g}")
    if summary["min_area"]:
        settings.append(f"a minimum object area of {summary['min_area']:,} px")
    return f"The predictions use {' and '.join(settings)}." if settings else None


def _format_rates(rates: Mapping[str, Any]) -> list[str]:
    estimates = [format_estimate(rates, key) for key in ("detection_rate", "false_alarm_rate")]
    return [*estimates, f"{rates['positive_images']:,}", f"{rates['negative_images']:,}"]


def _format_difference(estimate: Mapping[str, Any]) -> str:
    difference = format_percent(estimate["difference"])
    return f"{difference} ({format_interval(estimate['interval'])})" if estimate["interval"] else difference
