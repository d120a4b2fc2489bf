"""Prints the results of CLI commands as text on stdout. Each function takes the dictionary that ``--json`` prints."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from segcore.errors import format_count, format_list
from segcore.render import object_tables
from segcore.render.object_tables import TextTable
from segcore.render.terminal import (
    build_class_score_table,
    build_table,
    create_console,
    format_duration,
    format_evaluation_headline,
    format_interval,
    format_percent,
    format_score_summary,
    is_mostly_empty,
)

MAX_LISTED_SIZES = 3
MAX_LISTED_DISPUTED_IMAGES = 3
MAX_LISTED_DIFFERING_IMAGES = 5
LEFT_ALIGNED_RUN_COLUMN_COUNT = 2

_stdout_console = create_console(soft_wrap=True)


def print_dataset_summary(summary: Mapping[str, Any]) -> None:
    """Print the result of ``segcore inspect``."""
    splits = summary["splits"]
    for name, split in splits.items():
        _stdout_console.print(f"{name}: {format_count(split['images'], 'image')} of {_format_sizes(split['sizes'])}")

    rows = []
    for class_name in summary["classes"]:
        fractions = [_format_pixel_fraction(split["pixels"][class_name], split) for split in splits.values()]
        rows.append([class_name, *fractions])
    rows.append(["(ignored)", *(_format_pixel_fraction(split["ignored"], split) for split in splits.values())])
    _stdout_console.print(build_table(["class", *(f"{name} pixels" for name in splits)], rows))

    for name, split in splits.items():
        if split["missing"]:
            _print_warnings([f"Classes missing from {name}: {', '.join(split['missing'])}"])
        _print_warnings(summary["split_faults"].get(name, ()))
    for note in summary["notes"]:
        _stdout_console.print(note)
    _print_duplicates(summary)
    _stdout_console.print(f"Contact sheet: {summary['sheet']}")


def _format_pixel_fraction(pixel_count: int, split: Mapping[str, Any]) -> str:
    total_pixel_count = sum(split["pixels"].values()) + split["ignored"]
    return f"{pixel_count / total_pixel_count:.2%}" if pixel_count else "-"


def _print_duplicates(summary: Mapping[str, Any]) -> None:
    for name, duplicates in summary["near_duplicates"].items():
        examples = format_list([" ≈ ".join(pair) for pair in duplicates["examples"]])
        warning = (
            f"{name} has {format_count(duplicates['images'], 'image')} with a duplicate or near-duplicate in train, "
            f"which inflates the scores:{examples}\n"
            "To keep all images of a video or scene in one split, run `segcore prepare` with --group-by."
        )
        _print_warnings([warning])
    if not summary["duplicates"] and not summary["near_duplicates"]:
        _stdout_console.print("No duplicate or near-duplicate images were found across splits.")


def print_models(result: Mapping[str, Any]) -> None:
    """Print the result of ``segcore models``."""
    header = ["model", "classes", "trainable", "with BN statistics", "published", "GFLOPs"]
    rows = [
        [
            model["name"],
            str(model["classes"]),
            f"{model['parameters']:,}",
            f"{model['parameters_with_statistics']:,}",
            model["published"] or "-",
            f"{model['flops'] / 1e9:.1f}",
        ]
        for model in result["models"]
    ]
    _stdout_console.print(build_table(header, rows))
    _stdout_console.print(
        "Parameter counts are shown without and with BatchNorm (BN) running statistics, and as the paper reports.\n"
        "GFLOPs are for one forward pass at 224×224.\n"
        "model= also accepts smp/ARCHITECTURE/ENCODER, or FILE.py:NAME for a custom model."
    )


def print_scores(summary: Mapping[str, Any]) -> None:
    """Print the result of ``segcore evaluate``. If most images have no object, the object scores come first."""
    if is_mostly_empty(summary, summary["images"]):
        _stdout_console.print(format_evaluation_headline(summary), style="bold")
        _print_tables(object_tables.build_object_tables(summary))
        _stdout_console.print("\nPixels", style="bold")
        _print_pixel_scores(summary)
    else:
        _print_pixel_scores(summary)
        _print_tables([object_tables.build_matching_table(summary)])
        if summary["images_without_objects"]:
            _print_tables([object_tables.build_detection_table(summary)])
    _stdout_console.print(
        f"\nEvaluated {format_count(summary['images'], 'image')} (split: {summary['split']}) "
        f"at the labels' resolution: {_format_sizes(summary['resolution'])}"
    )
    if decoding := object_tables.describe_decoding(summary):
        _stdout_console.print(decoding)
    if point := summary.get("operating_point"):
        _print_tables([object_tables.build_operating_point_table(point)])
        _stdout_console.print(f"To apply it, pass these options to `segcore predict`: {point['predict_options']}")
    _print_warnings(summary["notes"])
    if summary["disputed"]:
        names = [image["name"] for image in summary["disputed"][:MAX_LISTED_DISPUTED_IMAGES]]
        _stdout_console.print(f"Labels to check: {', '.join(names)}")
    if "page" in summary:
        _stdout_console.print(f"Report with the worst images and the labels to check: {summary['page']}")


def _print_tables(tables: Iterable[TextTable]) -> None:
    for table in tables:
        _stdout_console.print(f"\n{table.title}", style="bold")
        _stdout_console.print(build_table(table.header, table.rows))
        _stdout_console.print(table.caption)


def _print_pixel_scores(summary: Mapping[str, Any]) -> None:
    _stdout_console.print(build_class_score_table(summary))
    _stdout_console.print(
        "Scores are percentages. Area error compares the predicted area with the true area. "
        "HD95 is the 95th-percentile Hausdorff distance."
    )
    headline = f"{format_score_summary(summary)}, mean accuracy {format_percent(summary['mean_accuracy'])}"
    if summary["miou_interval"]:
        headline += f" (95% confidence interval of the mIoU: {format_interval(summary['miou_interval'])})"
    _stdout_console.print(headline, style="bold")


def print_runs(result: Mapping[str, Any]) -> None:
    """Print the result of ``segcore runs``. Each row lists only the settings that differ from the majority."""
    runs = result["runs"]
    majority_settings = _find_majority_settings(runs, result["differing"])
    header = ["run", "state", "best mIoU", "final mIoU", "steps", "time", "settings that differ"]
    _print_run_table([header, *(_format_run_row(run, majority_settings) for run in runs)])
    if defaults := [f"{key}={value}" for key, value in majority_settings.items() if value != "None"]:
        _stdout_console.print(f"Unless its row shows another value, each run has: {' '.join(defaults)}")


def _find_majority_settings(runs: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> dict[str, str]:
    """Return the values, as text, that more than half of ``runs`` share. ``model`` is omitted, so each row shows it."""
    majority_settings = {}
    for key in keys:
        value, count = Counter(str(run["settings"].get(key)) for run in runs).most_common(1)[0]
        if 2 * count > len(runs) and key != "model":
            majority_settings[key] = value
    return majority_settings


def _format_run_row(run: Mapping[str, Any], majority_settings: Mapping[str, str]) -> list[str]:
    if run["step"] is None:
        progress = "-"
    elif run["step"] == run["steps"]:
        progress = f"{run['step']:,}"
    else:
        progress = f"{run['step']:,}/{run['steps']:,}"
    settings = [
        f"{key}={value}"
        for key, value in run["settings"].items()
        if value is not None and key != "steps" and str(value) != majority_settings.get(key)
    ]
    return [
        run["name"],
        run["state"],
        format_percent(run["miou"]),
        format_percent(run["final_miou"]),
        progress,
        format_duration(run["train_seconds"]) if run["train_seconds"] else "-",
        run.get("message", " ".join(settings)),
    ]


def _print_run_table(rows: Sequence[Sequence[str]]) -> None:
    """Align all columns but the last. A Rich table would take seconds to lay out a thousand rows."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for index, cell in enumerate(row[:-1]):
            padding = " " * (widths[index] - cell_len(cell))
            cells.append(cell + padding if index < LEFT_ALIGNED_RUN_COLUMN_COUNT else padding + cell)
        _stdout_console.out("  ".join([*cells, row[-1]]))


def print_comparison(result: Mapping[str, Any]) -> None:
    """Print the result of ``segcore compare``."""
    run_rows = [
        [run["run"], format_percent(run["miou"]), format_percent(run["mean_object_f1"])] for run in result["runs"]
    ]
    _stdout_console.print(build_table(["run", "mIoU", "mean object F1"], run_rows))
    has_empty_images = result["runs"][0]["images_without_objects"] > 0
    are_objects_first = is_mostly_empty(result["runs"][0], result["images"])
    for pair in result["comparisons"]:
        object_table = object_tables.build_difference_table(pair, include_detection=has_empty_images)
        _stdout_console.print(f"\nA is {pair['a']}, and B is {pair['b']}.")
        if are_objects_first:
            _stdout_console.print(f"\n{pair['detection_verdict']}", style="bold")
            _print_tables([object_table])
        _stdout_console.print(f"\n{pair['verdict']}", style="bold")
        class_rows = [
            [class_name, format_percent(estimate["difference"]), format_interval(estimate["interval"])]
            for class_name, estimate in pair["per_class"].items()
        ]
        _stdout_console.print(build_table(["class", "IoU of A - B", "95% interval"], class_rows))
        image_rows = [
            [image["image"], format_percent(image["a"]), format_percent(image["b"])]
            for image in pair["most_different"][:MAX_LISTED_DIFFERING_IMAGES]
        ]
        _stdout_console.print(build_table(["images that differ most", "mIoU of A", "mIoU of B"], image_rows))
        if not are_objects_first:
            _print_tables([object_table])
    units = result["resampled"]
    _stdout_console.print(
        f"\nCompared on {format_count(result['images'], 'image')} (split: {result['split']}). Scores are percentages. "
        f"The confidence intervals come from a paired bootstrap over {units['count']:,} {units['what']}."
    )
    if decoding := object_tables.describe_decoding(result):
        _stdout_console.print(decoding)
    _print_warnings(result["notes"])


def _format_sizes(size_counts: Mapping[str, int]) -> str:
    listed_sizes = ", ".join(list(size_counts)[:MAX_LISTED_SIZES])
    remaining_count = len(size_counts) - MAX_LISTED_SIZES
    if remaining_count > 0:
        return f"{listed_sizes} and {format_count(remaining_count, 'other size')}"
    return listed_sizes


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _stdout_console.print(warning, style="yellow")
