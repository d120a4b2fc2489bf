"""Encodes and writes the output files of each predicted image, and deletes those that have become stale."""

import io
import json
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from segcore.data.io.images import DecodedImage, encode_png
from segcore.data.io.video import Frame
from segcore.errors import ImageDecodeError, UserError
from segcore.inference import geojson_export, polygon_export
from segcore.inference.coco_export import AnnotatedImage
from segcore.inference.confidence import ConfidenceAccumulator, ImageConfidence, embed_confidence, read_confidence
from segcore.inference.output_paths import PredictionItem, PredictOptions
from segcore.inference.tiff_predictor import count_tiff_pixel_values
from segcore.labels import IGNORE_INDEX, ClassInfo, count_pixel_values
from segcore.render import visualization
from segcore.storage import StoragePath, output_signature

MAX_OVERLAY_SIDE = 4096


@dataclass
class PendingImage:
    """An input image or video frame whose outputs have yet to be written."""

    item: PredictionItem
    input_hash: str  # This covers the model, the options and the image. Each output stores it in its signature.
    content: bytes = b""
    image: DecodedImage | None = None
    frame: Frame | None = None
    accumulator: ConfidenceAccumulator = field(default_factory=ConfidenceAccumulator)


@dataclass
class PredictionResult:
    """The outcome for one image or video frame. If ``error_message`` is set, it failed and has no outputs."""

    image_path: str
    mask_path: str = ""
    error_message: str = ""
    is_up_to_date: bool = False  # The existing outputs were reused.
    areas: list[int] = field(default_factory=list)  # This holds the pixel count of each class.
    object_counts: list[int] = field(default_factory=list)  # Objects are not counted in TIFF outputs.
    coco: AnnotatedImage | None = None
    confidence: ImageConfidence | None = None
    frame_index: int | None = None


class PredictionWriter:
    """Manages the per-image files in ``output_directory``. Its methods may run in several threads at once."""

    def __init__(self, output_directory: StoragePath, classes: Sequence[ClassInfo], options: PredictOptions) -> None:
        self._output_directory = output_directory
        self._classes = classes
        self._class_names = [class_info.name for class_info in classes]
        self._options = options
        self.source_values = _build_source_value_table(classes) if options.label_ids else None
        self._class_values = (
            np.arange(len(classes)) if self.source_values is None else self.source_values[: len(classes)]
        )

    def check_existing_outputs(self, pending: PendingImage) -> PredictionResult | None:
        """Delete the stale auxiliary outputs of ``pending``, and return None if it needs to be predicted.

        Otherwise, return its result: either its outputs are up to date, or a user's file is at one of their paths.
        """
        item = pending.item
        names = item.get_output_names(self._options)
        existing_hashes = self._read_input_hashes(names.values())
        conflicts = [name for name, input_hash in existing_hashes.items() if input_hash is None]
        if conflicts and not self._options.overwrite:
            message = f"{conflicts[0]} exists, and segcore did not write it or it changed afterward"
            return PredictionResult(str(item.source_path), error_message=message)

        if existing_hashes:
            other_names = set(item.auxiliary_names.values()) - existing_hashes.keys()
            for name, input_hash in self._read_input_hashes(other_names).items():
                is_stale = input_hash != pending.input_hash or name == item.auxiliary_names["overlay"]
                if input_hash is not None and is_stale:
                    (self._output_directory / name).delete()

        if all(existing_hashes.get(name) == pending.input_hash for name in names.values()):
            mask_content = (self._output_directory / names["mask"]).read()
            return self._build_result(item, mask_content, labels=None, is_up_to_date=True)
        return None

    def handle_failure(self, item: PredictionItem, error: ImageDecodeError) -> PredictionResult:
        """Delete the outputs that segcore wrote for ``item`` earlier, and return a result with ``error``."""
        self.delete_outputs(item)
        return PredictionResult(str(item.source_path), error_message=str(error))

    def delete_outputs(self, item: PredictionItem) -> None:
        """Delete the outputs of ``item`` that segcore wrote and that have not changed since."""
        names = [*item.auxiliary_names.values(), *item.get_output_names(self._options).values()]
        for name, input_hash in self._read_input_hashes(names).items():
            if input_hash is not None:
                (self._output_directory / name).delete()

    def has_mask(self, item: PredictionItem) -> bool:
        return self._get_mask_path(item).is_file()

    def read_labels(self, item: PredictionItem) -> np.ndarray:
        """Return the labels in the PNG mask of ``item``."""
        return self._decode_labels(self._get_mask_path(item).read())

    def write_prediction(
        self, pending: PendingImage, labels: np.ndarray, probabilities: np.ndarray | None = None
    ) -> PredictionResult:
        """Encode and write the outputs for ``labels`` ``[H, W]`` and ``probabilities`` ``[C, H, W]``."""
        assert pending.image
        if self.source_values is None:
            mask = visualization.create_palette_image(labels, self._classes)
        else:
            mask = Image.fromarray(self.source_values[labels])
        files = {"mask": visualization.encode_pillow_png(mask), "image": pending.content}

        names = pending.item.get_output_names(self._options)
        if pending.frame and "image" in names:
            files["image"] = encode_png(pending.frame.pixels)
        if self._options.format == "geojson":
            files["polygons"] = geojson_export.encode_geojson(labels, self._classes)
        elif self._options.format == "labelme":
            image_name = posixpath.basename(names["image"])
            document = polygon_export.build_labelme_document(labels, self._class_names, image_name)
            files["polygons"] = json.dumps(document, ensure_ascii=False).encode(errors="replace")
        if probabilities is not None:
            files |= _encode_probabilities(probabilities, pending.image.nodata_mask)
        return self.write_files(pending, files, pending.image.pixels, labels)

    def write_files(
        self, pending: PendingImage, files: dict[str, bytes], image: np.ndarray, labels: np.ndarray
    ) -> PredictionResult:
        """Sign and write ``files``, which are keyed by output kind, and any overlay of ``labels`` on ``image``."""
        names = pending.item.get_output_names(self._options)
        if "polygons" in names and pending.item.needs_tiff_output:
            try:
                files["polygons"] = geojson_export.encode_tiff_geojson(files["mask"], self._classes)
            except ImageDecodeError as error:
                return self.handle_failure(pending.item, error)
        files["mask"] = embed_confidence(files["mask"], pending.accumulator.compute())
        if "overlay" in names:
            files["overlay"] = _encode_overlay(image, labels, self._classes)
        for kind, name in names.items():
            (self._output_directory / name).write(output_signature.add_signature(files[kind], pending.input_hash))
        return self._build_result(pending.item, files["mask"], labels, is_up_to_date=False)

    def _get_mask_path(self, item: PredictionItem) -> StoragePath:
        return self._output_directory / item.get_output_names(self._options)["mask"]

    def _decode_labels(self, mask_content: bytes) -> np.ndarray:
        values = np.array(Image.open(io.BytesIO(mask_content)))
        if self.source_values is None:
            return values
        labels_by_value = np.full(2**16, IGNORE_INDEX, np.uint8)
        labels_by_value[self._class_values] = range(len(self._classes))
        return labels_by_value[values]

    def _read_input_hashes(self, names: Iterable[str]) -> dict[str, str | None]:
        """Return the input hash of each file in ``names`` that exists, or None if its signature is invalid."""
        input_hashes = {}
        for name in dict.fromkeys(names):
            with suppress(FileNotFoundError, NotADirectoryError):
                input_hashes[name] = output_signature.read_input_hash((self._output_directory / name).read())
        return input_hashes

    def _build_result(
        self, item: PredictionItem, mask_content: bytes, labels: np.ndarray | None, is_up_to_date: bool
    ) -> PredictionResult:
        """Count the pixels and objects of a mask. If ``labels`` is None, they are decoded from ``mask_content``."""
        names = item.get_output_names(self._options)
        output_path = self._output_directory / names.get("polygons", names["mask"])
        result = PredictionResult(str(item.source_path), str(output_path), is_up_to_date=is_up_to_date)
        result.confidence = read_confidence(mask_content)
        result.frame_index = item.frame_index
        if item.needs_tiff_output:
            result.areas = count_tiff_pixel_values(mask_content)[self._class_values].tolist()
            return result

        if labels is None:
            labels = self._decode_labels(mask_content)
        result.areas, result.object_counts = polygon_export.count_pixels_and_objects(labels, len(self._classes))
        if self._options.format == "coco":
            height, width = labels.shape
            result.coco = {
                "image": {"file_name": names["image"], "height": height, "width": width},
                "objects": list(polygon_export.iter_coco_annotations(labels, self._class_names)),
            }
        return result


def _encode_probabilities(probabilities: np.ndarray, nodata_mask: np.ndarray | None) -> dict[str, bytes]:
    """Return the ``.npy`` file of ``probabilities``, and a PNG of their per-pixel maximum scaled to 0..255."""
    if nodata_mask is not None:
        probabilities[:, nodata_mask] = np.nan
    buffer = io.BytesIO()
    np.save(buffer, probabilities)
    confidence = np.nan_to_num(probabilities.astype(np.float32).max(axis=0))
    confidence_image = Image.fromarray((255 * confidence).round().astype(np.uint8))
    return {"probabilities": buffer.getvalue(), "confidence": visualization.encode_pillow_png(confidence_image)}


def _encode_overlay(image: np.ndarray, labels: np.ndarray, classes: Sequence[ClassInfo]) -> bytes:
    """Return a JPEG of ``labels`` blended over ``image``, with a legend of the classes that occur."""
    image = visualization.resize_to_fit(visualization.convert_to_rgb8(image), MAX_OVERLAY_SIDE, allow_upscale=False)
    labels = visualization.resize_to_fit(labels, MAX_OVERLAY_SIDE, allow_upscale=False)
    areas = count_pixel_values(labels)[: len(classes)]
    present_classes = [class_info for class_info, area in zip(classes, areas, strict=True) if area]
    overlay = visualization.render_overlay(image, labels, classes)
    return visualization.encode_pillow_jpeg(visualization.add_legend(overlay, present_classes))


def _build_source_value_table(classes: Sequence[ClassInfo]) -> np.ndarray:
    """Return a 256-entry lookup table from a label to its value in the source masks.

    ``IGNORE_INDEX`` maps to the largest value of the table's dtype that no class uses.
    """
    source_values = [class_info.source_value for class_info in classes if class_info.source_value is not None]
    if len(source_values) < len(classes):
        raise UserError("--label-ids needs classes with integer label values, but this run was trained on color masks.")
    dtype = np.min_scalar_type(max(source_values))
    unused_values = set(range(np.iinfo(dtype).max + 1)) - set(source_values)
    table = np.full(256, max(unused_values), dtype)
    table[: len(source_values)] = source_values
    return table
