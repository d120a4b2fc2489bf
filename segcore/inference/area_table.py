"""Builds ``areas.csv``, which has one row for each predicted image or video frame."""

from collections.abc import Sequence

from segcore.inference.prediction_writer import PredictionResult
from segcore.storage import StoragePath, output_signature
from segcore.storage.csv_encoding import encode_csv

AREAS_FILENAME = "areas.csv"
SECONDS_DECIMAL_COUNT = 6
_FIRST_COLUMNS = ["image", "mask"]
_OTHER_COLUMNS_PATTERN = r"(pixels|objects|max probability) .*|confidence|frame|seconds"


def check_area_table_overwrite(output_directory: StoragePath) -> None:
    """Raise ``UserError`` if the table exists with a column that no release of segcore writes."""
    output_signature.check_csv_overwrite(output_directory / AREAS_FILENAME, _FIRST_COLUMNS, _OTHER_COLUMNS_PATTERN)


class AreaTable:
    """Stores its rows encoded, which takes far less memory than the results of many images."""

    def __init__(self, output_directory: StoragePath, class_names: Sequence[str], has_videos: bool) -> None:
        self._output_directory = output_directory
        self._class_names = class_names
        self._has_videos = has_videos
        self._encoded_rows: list[bytes] = []

    def add_row(self, result: PredictionResult, seconds: float | None) -> None:
        """Add the row of an image, or of a frame with the display time ``seconds``. None becomes an empty cell."""
        empty_cells = [None] * len(self._class_names)
        confidence, max_probabilities = result.confidence or (None, empty_cells)
        mask_name = result.mask_path.removeprefix(f"{self._output_directory}/")
        row = [result.image_path, mask_name, *result.areas, *(result.object_counts or empty_cells)]
        row += [confidence, *max_probabilities]
        if self._has_videos:
            row += [result.frame_index, None if seconds is None else round(seconds, SECONDS_DECIMAL_COUNT)]
        self._encoded_rows.append(encode_csv([row]))

    def write(self) -> None:
        header = list(_FIRST_COLUMNS)
        header += [f"pixels {name}" for name in self._class_names]
        header += [f"objects {name}" for name in self._class_names]
        header += ["confidence", *(f"max probability {name}" for name in self._class_names)]
        if self._has_videos:
            header += ["frame", "seconds"]
        (self._output_directory / AREAS_FILENAME).write(b"".join([encode_csv([header]), *sorted(self._encoded_rows)]))
