"""Writes a sweep's report as HTML, JSON, CSV, Markdown and LaTeX, and logs its main tables."""

import logging
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from PIL import Image

from segcore.render import html, terminal, visualization
from segcore.render.log_handler import BOLD
from segcore.render.notebook import NotebookResult
from segcore.runs.sweep import Sweep
from segcore.sweeps import figures, tables
from segcore.sweeps.analysis import analyze_sweep
from segcore.sweeps.groups import OBJECT_METRICS, TrialGroup, rank_groups, read_groups
from segcore.sweeps.predictions import PredictionComparison, build_prediction_comparison
from segcore.sweeps.report_schema import SweepReport
from segcore.sweeps.settings import find_varying_keys, omit_keys
from segcore.sweeps.table_formats import Table, escape_markdown, format_latex_table, format_markdown_table

logger = logging.getLogger(__name__)

MAX_EXPANDED_ROWS = 12  # The HTML page collapses longer tables.
THUMBNAIL_SIZE = 360


def write_report(sweep: Sweep) -> SweepReport:
    """Write the report on the trials' current results to ``<sweep>/report``, and return ``report.json``."""
    info = sweep.read_info()
    groups = read_groups(sweep, info)
    report = analyze_sweep(sweep, info, groups)
    all_tables = [
        tables.build_overview_table(report),
        tables.build_comparison_table(report),
        *(tables.build_comparison_table(report, metric) for metric in ("boundary_iou", *OBJECT_METRICS)),
    ]
    main_tables = [table for table in all_tables if table.rows]

    directory = sweep.artifact_directory
    (directory / "report.json").write_json(report)
    (directory / "trials.csv").write(tables.encode_trials_csv(groups))
    (directory / "report.md").write(_render_markdown(report, main_tables).encode())
    (directory / "report.tex").write("\n".join(map(format_latex_table, main_tables)).encode())

    ranked_groups = rank_groups(groups)
    predictions = build_prediction_comparison(ranked_groups) if report["leader"] else None
    images = _render_figures(ranked_groups, predictions)
    for filename, content in images.items():
        (directory / filename).write(content)
    (directory / "report.html").write(_render_html(sweep.directory.name, report, ranked_groups, predictions))

    _log_report(report, main_tables)
    image_readers = [(directory / filename).read for filename in images]
    return cast(SweepReport, NotebookResult(report).with_display(report["verdict"], image_readers))


def _render_markdown(report: SweepReport, main_tables: Sequence[Table]) -> str:
    # The verdict and the caveats must be the first paragraphs, which become the description of the MLflow run.
    paragraphs = [escape_markdown(text) + "\n" for text in (report["verdict"], *report["caveats"])]
    return "\n".join([*paragraphs, *map(format_markdown_table, main_tables)])


def _log_report(report: SweepReport, main_tables: Sequence[Table]) -> None:
    for table in main_tables:
        logger.info(table.caption, extra={"style": "dim"})
        terminal.log_table(terminal.build_table(table.header, table.rows))
        logger.info("")
    logger.info(report["verdict"], extra=BOLD)
    for caveat in report["caveats"]:
        logger.info(caveat)
    logger.info(f"Report: {report['html']}")


def _has_history(groups: Sequence[TrialGroup]) -> bool:
    return any(result.history for group in groups for result in group.results)


def _render_figures(ranked_groups: Sequence[TrialGroup], predictions: PredictionComparison | None) -> dict[str, bytes]:
    """Return the encoded figures for which there is data, by filename."""
    images = {}
    if _has_history(ranked_groups):
        images["curves.png"] = figures.plot_learning_curves(ranked_groups)
    if ranked_groups[0].mean_miou is not None:
        images["boxes.png"] = figures.plot_score_boxplots(ranked_groups)
    if predictions:
        images["predictions.jpeg"] = predictions.render_sheet()
    return images


def _encode_thumbnails(views: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    return {
        caption: visualization.encode_pillow_jpeg(Image.fromarray(visualization.resize_to_fit(view, THUMBNAIL_SIZE)))
        for caption, view in views.items()
    }


def _render_html(
    sweep_name: str, report: SweepReport, ranked_groups: Sequence[TrialGroup], predictions: PredictionComparison | None
) -> bytes:
    results = [result for group in ranked_groups for result in group.results]
    finished_results = [result for result in results if result.status == "finished"]
    infos = [result.info for result in results if result.info]
    scores = [score for group in report["groups"] for score in group["miou"]]
    configs = [group["config"] for group in report["groups"]]
    shared_settings = omit_keys(configs[0], *find_varying_keys(configs))

    curves = {}
    if _has_history(ranked_groups):
        curves = {title: figures.plot_metric_curve(ranked_groups, key) for key, title in figures.CURVE_TITLES.items()}
    compared_images = [
        (image.name, _encode_thumbnails(image.full_views), _encode_thumbnails(image.zoomed_views))
        for image in (predictions.images if predictions else ())
    ]
    return html.render_template(
        "report.html.jinja",
        sweep_name=sweep_name,
        report=report,
        tables=tables,
        ranking=[(group, figures.get_rank_color(index)) for index, group in enumerate(tables.sort_by_rank(report))],
        min_score=min(scores, default=0),
        max_score=max(scores, default=0),
        is_cross_validation=bool(ranked_groups[0].fold_count),
        max_expanded_rows=MAX_EXPANDED_ROWS,
        finished_count=len(finished_results),
        trial_count=len(results),
        failed_results=[result for result in results if result.status in ("diverged", "failed")],
        curves=curves,
        colored_group_count=figures.COLORED_GROUP_COUNT,
        classes=predictions.classes if predictions else [],
        compared_images=compared_images,
        shared_settings={key: value for key, value in shared_settings.items() if value is not None},
        hardware=sorted({result.hardware for result in finished_results}),
        fingerprints=sorted({info.fingerprint for info in infos}),
        versions=sorted({info.code for info in infos}),
    )
