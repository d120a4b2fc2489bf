"""Reads LabelMe's JSON files, one for each image, and the directories that its export command makes of them."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from segcore.data.io.files import SourceFile
from segcore.data.io.images import DecodedImage, decode_image
from segcore.data.prepare.formats import annotation_io
from segcore.data.prepare.inputs import ImageFile, ImageInput, NamedAnnotation
from segcore.data.prepare.masks.decoding import decode_mask
from segcore.data.prepare.masks.painting import RasterizedLabels
from segcore.data.prepare.masks.rasterization import Shape, ShapeAnnotation, sanitize_class_name
from segcore.data.prepare.source import SamplePair, Source
from segcore.data.subsampling import sample_evenly
from segcore.errors import ImageDecodeError, UserError
from segcore.labels import IGNORE_INDEX, IGNORE_NAME, ClassRow
from segcore.runtime.threads import map_in_threads

LABEL_NAMES_FILE = "label_names.txt"


@dataclass(frozen=True, slots=True)
class EmbeddedImage(ImageInput):
    """The base64 copy of the image in the ``imageData`` field of a JSON file."""

    file: SourceFile

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return (self.file,)

    def load(self, bands: int | None) -> tuple[DecodedImage, bytes]:
        try:
            content = base64.b64decode(annotation_io.read_json(self.file)["imageData"])
        except (ValueError, TypeError) as error:
            raise ImageDecodeError("its imageData is damaged") from error
        return decode_image(content, bands), content


def read(files: Sequence[SourceFile], label_files: Sequence[SourceFile]) -> Source | None:
    json_files = [file for file in label_files if file.suffix == ".json"]
    if not any(annotation_io.contains_any_marker(file, b'"shapes"') for file in sample_evenly(json_files, 8)):
        return None
    source = Source("LabelMe polygons")
    image_index = annotation_io.FileIndex.from_images(files)
    results = map_in_threads(partial(_read_pair, file, image_index) for file in json_files)
    json_file_by_image: dict[SourceFile, SourceFile] = {}
    for file, result in zip(json_files, results, strict=True):
        if result is None:
            continue
        source.handled_files.add(file)
        if isinstance(result, str):
            source.problems.append(result)
        elif json_file_by_image.setdefault(result.file, file) != file:
            source.problems.append(f"{json_file_by_image[result.file]} and {file} are both for {result.file}")
        else:
            source.pairs.append(result)
    if not source.handled_files:
        return None
    source.annotation_classes = _make_class_rows(annotation_io.list_shape_labels(source))
    return source


def _make_class_rows(labels: Iterable[str]) -> list[ClassRow]:
    return [ClassRow(name) for name in sorted(set(labels) - {IGNORE_NAME})]


def _read_pair(file: SourceFile, image_index: annotation_io.FileIndex) -> SamplePair | str | None:
    """Return the pair, or the description of a problem, or None if ``file`` is in another format."""
    try:
        content = annotation_io.read_json(file)
        if not isinstance(content, dict) or "shapes" not in content:
            return None
        if any(shape["label"] is None or not str(shape["label"]).strip() for shape in content["shapes"]):
            return f"{file}: a shape has no label"
        # The order of the list is the drawing order, which LabelMe's users can change.
        shapes = tuple(_parse_shape(shape, layer) for layer, shape in enumerate(content["shapes"]))
        size = (int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0))
        image_path = str(content.get("imagePath") or file.path.stem)
    except UserError as error:
        return str(error)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        return f"{file}: a shape is damaged ({error!r})"
    # A sibling takes precedence, because `imagePath` is stale after both files were renamed.
    matches = image_index.find_siblings(file)
    if len(matches) != 1:
        matches = image_index.find_nearest(image_path, file) or image_index.find_nearest(file.path.stem, file)
    if len(matches) != 1 and not content.get("imageData"):
        return f"{file}: {annotation_io.format_lookup_error(matches, image_path)}"
    image = ImageFile(matches[0]) if len(matches) == 1 else EmbeddedImage(file)
    return SamplePair(image, ShapeAnnotation(str(file), shapes, size if all(size) else None))


def _parse_shape(shape: dict, layer: int) -> Shape:
    label = sanitize_class_name(shape["label"])
    kind = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], float).ravel()
    if kind != "mask":
        return Shape(label, str(kind), [points], layer)
    left, top, right, bottom = (round(value) for value in points.tolist())
    # LabelMe crops a mask to its box only if the corners are integers.
    size = (None, None) if (points % 1).any() else (max(bottom - top + 1, 0), max(right - left + 1, 0))
    return Shape(label, "png", [left, top, base64.b64decode(shape["mask"]), *size], layer)


@dataclass(frozen=True, slots=True)
class PerImageIndexedMask(NamedAnnotation):
    """A mask whose values index ``names``, which differ from image to image."""

    file: SourceFile
    names: tuple[str, ...]

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return (self.file,)

    @property
    def content_tag(self) -> str:
        return repr(self.names)

    def rasterize(self, size: tuple[int, int], labels: Mapping[str, int]) -> RasterizedLabels:
        values = decode_mask(self.file.read()).pixels
        if values.ndim == 3 or ((values >= len(self.names)) & (values != IGNORE_INDEX)).any():
            raise ImageDecodeError(f"it has values that its {LABEL_NAMES_FILE} lacks")
        lookup = np.full(256, IGNORE_INDEX, np.uint8)
        lookup[: len(self.names)] = [labels.get(name, IGNORE_INDEX) for name in self.names]
        return RasterizedLabels(lookup[values], {})


def read_exported(files: Sequence[SourceFile]) -> Source | None:
    """Read directories that each hold ``img.png``, ``label.png`` and ``label_names.txt``."""
    if not any(file.entry.path.endswith(LABEL_NAMES_FILE) for file in files):
        return None
    files_by_directory: dict[object, dict[str, SourceFile]] = defaultdict(dict)
    for file in files:
        files_by_directory[file.path.parent][file.path.name] = file
    source = Source("LabelMe's exported folders")
    all_names: set[str] = set()
    for files_by_name in files_by_directory.values():
        if not {"img.png", "label.png", LABEL_NAMES_FILE} <= files_by_name.keys():
            continue
        lines = annotation_io.read_text(files_by_name[LABEL_NAMES_FILE]).splitlines()
        names = tuple(sanitize_class_name(line) for line in lines if line.strip())
        mask = PerImageIndexedMask(files_by_name["label.png"], names)
        source.pairs.append(SamplePair(ImageFile(files_by_name["img.png"]), mask))
        source.handled_files.update(files_by_name.values())
        all_names.update(names)
    source.annotation_classes = _make_class_rows(all_names)
    source.notes.append(f"The values of each mask are read with the {LABEL_NAMES_FILE} in its directory.")
    return source if source.pairs else None
