"""Writes the files of an evaluation: the HTML page, its figures, the per-image CSV and the scores as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from segcore.evaluation import dispute
from segcore.evaluation.image_metrics import ImageScores, Thumbnails
from segcore.labels import IGNORE_INDEX, ClassInfo, is_background
from segcore.metrics import compute_iou, convert_nan_to_none
from segcore.render import html, object_tables, visualization
from segcore.render.charts import plot_confusion_matrix, plot_detection_curve, plot_learning_curve
from segcore.render.terminal import format_evaluation_headline, format_percent, is_mostly_empty
from segcore.runs.run import HistoryRow
from segcore.storage import StoragePath, output_signature
from segcore.storage.csv_encoding import encode_csv

HTML_FILENAME = "evaluation.html"
CSV_FILENAME = "images.csv"
SCORES_FILENAME = "scores.json"
WORST_IMAGES_FILENAME = "worst.png"
CONFUSION_MATRIX_FILENAME = "confusion_matrix.png"
DETECTION_CURVE_FILENAME = "detection_curve.png"
MAX_PLOTTED_CLASS_COUNT = 30  # The page omits a larger confusion matrix, whose labels would be illegible.
LISTED_CONFUSION_COUNT = 10
CSV_FIRST_COLUMNS = ("image", "miou", "pixel_accuracy")
CSV_OBJECT_COLUMNS = ("true_objects", "predicted_objects", "matched_objects")

ScoredThumbnails = Sequence[tuple[ImageScores, Thumbnails]]


def check_report_overwrite(directory: StoragePath) -> None:
    """Raise ``UserError`` if writing a report to ``directory`` would replace a file that segcore did not write."""
    output_signature.check_csv_overwrite(
        directory / CSV_FILENAME, CSV_FIRST_COLUMNS, r"iou .*|dispute|split|(true|predicted|matched)_objects"
    )
    output_signature.check_image_overwrite(directory / DETECTION_CURVE_FILENAME)
    output_signature.check_image_overwrite(directory / HTML_FILENAME)

    # scores.json equals the output of --json, and a signature would add a key, so it is recognized by its keys.
    scores_path = directory / SCORES_FILENAME
    if scores_path.is_file():
        content = scores_path.read()
        if not all(key in content for key in (b'"per_class_iou"', b'"views"', b'"worst"')):
            raise output_signature.make_overwrite_error(scores_path)
        if b'"trained_on_images"' not in content:  # The report predates release 0.3.0, so its figures are unsigned.
            return
    output_signature.check_image_overwrite(directory / WORST_IMAGES_FILENAME)
    output_signature.check_image_overwrite(directory / CONFUSION_MATRIX_FILENAME)


@dataclass
class EvaluationReport:
    """The content of an evaluation's files."""

    name: str
    summary: dict[str, Any]  # This is the result of `segcore.evaluate`.
    classes: list[ClassInfo]
    positive_class: int | None
    history: list[HistoryRow]
    image_scores: Sequence[ImageScores]
    image_splits: Sequence[str]
    worst_images: ScoredThumbnails
    disputed_images: ScoredThumbnails

    def write(self, directory: StoragePath) -> None:
        """Write all files to ``directory``, and then add the paths ``pictures`` and ``page`` to ``summary``."""
        class_names = [class_info.name for class_info in self.classes]
        confusion_matrix_png = plot_confusion_matrix(self.summary["confusion_matrix"], class_names)
        detection_curve_png = self.render_detection_curve() if "operating_point" in self.summary else None
        signed_files = {
            WORST_IMAGES_FILENAME: self.render_worst_images(),
            CONFUSION_MATRIX_FILENAME: confusion_matrix_png,
            HTML_FILENAME: self._render_page(confusion_matrix_png, detection_curve_png),
        }
        if detection_curve_png:
            signed_files[DETECTION_CURVE_FILENAME] = detection_curve_png
        for name, content in signed_files.items():
            (directory / name).write(output_signature.add_signature(content))
        (directory / CSV_FILENAME).write(encode_csv(self._iter_csv_rows()))
        paths = {"pictures": str(directory), "page": str(directory / HTML_FILENAME)}
        (directory / SCORES_FILENAME).write_json(self.summary | paths)
        self.summary.update(paths)

    def render_learning_curve(self) -> bytes:
        return plot_learning_curve(self.history)

    def render_detection_curve(self) -> bytes:
        return plot_detection_curve(self.summary["operating_point"])

    def render_worst_images(self) -> bytes:
        """Return a PNG contact sheet with one row for each of ``worst_images``."""
        rows = []
        for scores, (image, ground_truth, prediction, crop_caption) in self.worst_images:
            caption = f"{scores.name}{crop_caption}: {self._format_score(scores)}"
            rows.append(
                visualization.build_comparison_row(
                    caption, image, ground_truth, prediction, self.classes, self.positive_class
                )
            )
        sheet = visualization.render_contact_sheet(rows, self.classes) if rows else Image.new("RGB", (1, 1), "white")
        return visualization.encode_pillow_png(sheet)

    def _render_page(self, confusion_matrix_png: bytes, detection_curve_png: bytes | None) -> bytes:
        point = self.summary.get("operating_point")
        return html.render_template(
            "evaluation.html.jinja",
            name=self.name,
            scores=self.summary,
            headline=format_evaluation_headline(self.summary),
            is_mostly_empty=is_mostly_empty(self.summary, self.summary["images"]),
            decoding=object_tables.describe_decoding(self.summary),
            object_tables=object_tables.build_object_tables(self.summary),
            operating_point_table=object_tables.build_operating_point_table(point) if point else None,
            detection_curve=detection_curve_png,
            min_dispute_cutoff=dispute.MIN_DISPUTE_CUTOFF,
            cutoff_median_factor=dispute.CUTOFF_MEDIAN_FACTOR,
            min_assessing_iou=dispute.MIN_ASSESSING_IOU,
            colors={class_info.name: class_info.colour for class_info in self.classes},
            false_negative_color=visualization.FALSE_NEGATIVE_COLOR,
            false_positive_color=visualization.FALSE_POSITIVE_COLOR,
            other_error_color=visualization.OTHER_ERROR_COLOR,
            learning_curve=self.render_learning_curve() if self.history else None,
            confusion_matrix=confusion_matrix_png if len(self.classes) <= MAX_PLOTTED_CLASS_COUNT else None,
            confusions=self._list_largest_confusions(),
            worst_cards=[self._build_card(*entry) for entry in self.worst_images],
            disputed_cards=[self._build_card(*entry) for entry in self.disputed_images],
        )

    def _list_largest_confusions(self) -> list[tuple[str, str, float]]:
        """Return the true class, the predicted class and the fraction of the true class, for the largest errors."""
        matrix = np.array(self.summary["confusion_matrix"])
        fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
        np.fill_diagonal(fractions, 0)
        cells = sorted(np.argwhere(fractions).tolist(), key=lambda cell: -fractions[*cell])
        return [
            (self.classes[row].name, self.classes[column].name, fractions[row, column])
            for row, column in cells[:LISTED_CONFUSION_COUNT]
        ]

    def _build_card(self, scores: ImageScores, thumbnails: Thumbnails) -> dict[str, Any]:
        """Return the page's entry for one image, whose ``panels`` map a caption to a JPEG."""
        image, ground_truth, prediction, crop_caption = thumbnails
        error_class = visualization.select_error_class(ground_truth, prediction, self.classes, self.positive_class)
        error_map = visualization.render_error_map(image, ground_truth, prediction, error_class)
        panels = {
            f"Image{crop_caption}": image,
            "Ground truth": visualization.render_overlay(image, ground_truth, self.classes),
            "Prediction": visualization.render_overlay(image, prediction, self.classes),
            f"Errors for {self.classes[error_class].name}": error_map,
        }
        jpegs = {
            caption: visualization.encode_pillow_jpeg(Image.fromarray(pixels)) for caption, pixels in panels.items()
        }
        labels = np.union1d(ground_truth, prediction).tolist()
        visible_classes = [self.classes[label] for label in labels if label != IGNORE_INDEX]
        return {
            "name": scores.name,
            "score": self._format_score(scores),
            "dispute": scores.dispute,
            "panels": jpegs,
            "classes": [class_info for class_info in visible_classes if not is_background(class_info.name)],
            "has_ignored_pixels": IGNORE_INDEX in labels,
            "error_class_name": self.classes[error_class].name,
        }

    def _format_score(self, scores: ImageScores) -> str:
        metric_name = "mIoU" if self.positive_class is None else "IoU"
        iou = convert_nan_to_none(scores.compute_primary_iou(self.positive_class))
        return f"{metric_name} {format_percent(iou)}"

    def _iter_csv_rows(self) -> Iterator[list[object]]:
        class_columns = [f"iou {class_info.name}" for class_info in self.classes]
        yield [*CSV_FIRST_COLUMNS, *class_columns, *CSV_OBJECT_COLUMNS, "dispute", "split"]
        entries = zip(self.image_scores, self.image_splits, strict=True)
        for scores, split in sorted(entries, key=lambda entry: entry[0].name):
            miou, *class_ious = map(convert_nan_to_none, compute_iou(scores.overlaps))
            counts = scores.object_counts
            totals = [int(values.sum()) for values in (counts.true_by_size, counts.predicted, counts.matched_by_size)]
            yield [scores.name, miou, scores.pixel_accuracy, *class_ious, *totals, scores.dispute, split]
