"""Predicts TIFF files that are georeferenced, have several pages or exceed the size limits. Outputs are TIFFs too."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segcore.data.io import images, tiff
from segcore.data.io.files import SourceFile
from segcore.errors import ImageDecodeError
from segcore.inference.confidence import ConfidenceAccumulator
from segcore.inference.segmenter import InferenceOptions, Segmenter
from segcore.inference.thresholding import LabelDecoder
from segcore.labels import IGNORE_INDEX, build_palette, count_pixel_values
from segcore.render import visualization

MAX_IN_MEMORY_PIXELS = 4_000_000  # A larger page is read and written by windows.
MAX_OVERVIEW_SIDE = 2048
ROWS_PER_COUNTING_WINDOW = 256
# These are the positions of each kind of output in the array from `TiffPredictor._build_output_planes`.
OUTPUT_PLANES = {"mask": slice(0, 1), "confidence": slice(1, 2), "probabilities": slice(2, None)}


class TiffPrediction(NamedTuple):
    """The encoded files by output kind, with an RGB overview of the first page and its labels for the overlay."""

    files: dict[str, bytes]
    image: np.ndarray
    labels: np.ndarray


def needs_tiff_output(file: SourceFile) -> bool:
    """Return whether the TIFF ``file`` needs ``TiffPredictor``, rather than being predicted as a plain image."""
    try:
        with tiff.open_tiff(file.opener) as page:
            header = page.header
    except ImageDecodeError:
        return False
    has_too_many_pixels = header.height * header.width > images.MAX_PIXELS
    has_too_long_side = max(header.height, header.width) > images.MAX_SIDE
    return header.is_georeferenced or header.page_count > 1 or has_too_many_pixels or has_too_long_side


def count_tiff_pixel_values(content: bytes) -> np.ndarray:
    """Return the pixel count of each 16-bit value, over all pages of a mask that ``TiffPredictor`` encoded."""
    counts = np.zeros(2**16, np.int64)
    with tiff.open_tiff(content) as page:
        page_count = page.header.page_count
    for page_index in range(page_count):
        with tiff.open_tiff(content, page_index) as page:
            for top in range(0, page.header.height, ROWS_PER_COUNTING_WINDOW):
                window = (slice(top, top + ROWS_PER_COUNTING_WINDOW), slice(None))
                window_counts = count_pixel_values(page.read(window)[..., 0])
                counts[: len(window_counts)] += window_counts
    return counts


class TiffPredictor:
    """Predicts one TIFF file per call, and raises ``ImageDecodeError`` if the file cannot be used.

    Args:
        segmenter: The model.
        options: The tile size and test-time augmentation.
        label_decoder: Converts probabilities to labels.
        source_values: A lookup table from a label to the value that is written, or None to write the labels.
        should_write_probabilities: Whether to also encode the confidence and the class probabilities, in percent.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        options: InferenceOptions,
        label_decoder: LabelDecoder,
        source_values: np.ndarray | None,
        should_write_probabilities: bool,
    ) -> None:
        self._segmenter = segmenter
        self._spec = segmenter.spec
        self._options = options
        self._label_decoder = label_decoder
        self._source_values = source_values
        self._should_write_probabilities = should_write_probabilities

    def __call__(self, file: SourceFile, accumulator: ConfidenceAccumulator) -> TiffPrediction:
        """Predict ``file``, and add the probabilities of all its pages to ``accumulator``."""
        with tiff.open_tiff(file.opener) as page:
            page_count = page.header.page_count
            if page_count == 1:
                return self._predict_geotiff(page, accumulator)
        return self._predict_stack(file, page_count, accumulator)

    def _predict_stack(self, file: SourceFile, page_count: int, accumulator: ConfidenceAccumulator) -> TiffPrediction:
        if self._should_write_probabilities:
            raise ImageDecodeError("--probabilities does not support multi-page TIFFs")
        masks = []
        for page_index in range(page_count):
            with tiff.open_tiff(file.opener, page_index) as page:
                labels = np.concatenate([planes[0] for _, planes in self._predict_strips(page, accumulator)])
                if page_index == 0:
                    overview_image = self._read_overview(page, stride=1)
                    overview_labels = labels
            if self._source_values is None:
                masks.append(visualization.create_palette_image(labels, self._spec.classes))
            else:
                masks.append(Image.fromarray(self._source_values[labels]))
        buffer = io.BytesIO()
        masks[0].save(buffer, "TIFF", save_all=True, append_images=masks[1:], compression="tiff_lzw")
        return TiffPrediction({"mask": buffer.getvalue()}, overview_image, overview_labels)

    def _predict_geotiff(self, page: tiff.TiffPage, accumulator: ConfidenceAccumulator) -> TiffPrediction:
        from rasterio import MemoryFile
        from rasterio.windows import Window

        stride = math.ceil(max(page.dataset.shape) / MAX_OVERVIEW_SIDE)
        overview_image = self._read_overview(page, stride)
        overview_strips = []
        kinds = list(OUTPUT_PLANES) if self._should_write_probabilities else ["mask"]
        # GDAL does not report a full disk, so the compressed files are built in memory.
        with ExitStack() as buffer_stack:
            buffers = {kind: buffer_stack.enter_context(MemoryFile()) for kind in kinds}
            with ExitStack() as dataset_stack:
                datasets = {}
                for kind, buffer in buffers.items():
                    datasets[kind] = dataset_stack.enter_context(self._open_output_dataset(kind, buffer, page.dataset))
                    self._write_metadata(kind, datasets[kind], page.dataset)
                for top, planes in self._predict_strips(page, accumulator):
                    window = Window(0, top, planes.shape[2], planes.shape[1])
                    for kind, dataset in datasets.items():
                        values = planes[OUTPUT_PLANES[kind]]
                        dataset.write(self._map_to_mask_values(values) if kind == "mask" else values, window=window)
                    first_overview_row = -top % stride
                    overview_strips.append(planes[0, first_overview_row::stride, ::stride].copy())
            files = {kind: buffer.read() for kind, buffer in buffers.items()}
        return TiffPrediction(files, overview_image, np.concatenate(overview_strips))

    def _predict_strips(
        self, page: tiff.TiffPage, accumulator: ConfidenceAccumulator
    ) -> Iterator[tuple[int, np.ndarray]]:
        return self._label_decoder.postprocess_strips(self._predict_unfiltered_strips(page, accumulator))

    def _predict_unfiltered_strips(
        self, page: tiff.TiffPage, accumulator: ConfidenceAccumulator
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each strip's first row, and its output planes with ``IGNORE_INDEX`` for no-data pixels."""
        height, width = page.dataset.shape
        scaler = self._spec.scaler
        nodata_windows: list[tuple[slice, np.ndarray]] = []
        last_nodata_mask: np.ndarray | None = None

        def read_window(window: tiff.Window) -> np.ndarray | None:
            nonlocal last_nodata_mask
            image = images.decode_tiff(page, scaler.band_count, window)
            last_nodata_mask = image.nodata_mask
            if image.nodata_mask is not None:
                nodata_windows.append((window[1], image.nodata_mask))
                if image.nodata_mask.all():
                    return None
            return scaler(self._spec.input_record.adapt_pixels(image.fill_nodata(), image.input_record))

        def decode_tile(probabilities: Tensor) -> Tensor:
            # Each tile is decoded directly after its window is read, and starts at the same pixel.
            shrink = self._spec.shrink
            accumulator.update(
                probabilities, None if last_nodata_mask is None else last_nodata_mask[::shrink, ::shrink]
            )
            return self._build_output_planes(probabilities)

        if self._spec.resize and height * width > images.MAX_PIXELS:
            raise ImageDecodeError(
                f"this run resizes whole images, but {height}×{width} pixels exceed the limit of "
                f"{images.MAX_PIXELS:,}; train with shrink instead of resize"
            )
        strips: Iterable[tuple[int, np.ndarray]]
        if self._spec.resize or height * width <= MAX_IN_MEMORY_PIXELS:
            pixels = read_window((slice(None), slice(None)))
            probabilities = self._predict_whole_page(pixels, height, width)
            accumulator.update(probabilities, last_nodata_mask)
            strips = [(0, self._build_output_planes(probabilities).cpu().numpy())]
        else:
            strips = self._segmenter.predict_strips(read_window, (height, width), self._options, decode_tile)
        for top, planes in strips:
            # The windows read since the previous strip start at this strip's first row, and may extend below it.
            for columns, nodata_mask in nodata_windows:
                planes[:, :, columns][:, nodata_mask[: planes.shape[1]]] = IGNORE_INDEX
            nodata_windows.clear()
            yield top, planes

    def _predict_whole_page(self, pixels: np.ndarray | None, height: int, width: int) -> Tensor:
        """Return the probabilities of a page. ``pixels`` is None if the page has only no-data pixels."""
        if pixels is None:
            return torch.zeros(len(self._spec.classes), height, width)
        return self._segmenter.predict_image_probabilities(pixels, self._options)

    def _build_output_planes(self, probabilities: Tensor) -> Tensor:
        """Return ``uint8`` planes: the labels and, if requested, the confidence and each class's percentage."""
        planes = [self._label_decoder(probabilities)[None]]
        if self._should_write_probabilities:
            percentages = (100 * probabilities).round().to(torch.uint8)
            planes += [percentages.amax(dim=0, keepdim=True), percentages]
        return torch.cat(planes)

    def _read_overview(self, page: tiff.TiffPage, stride: int) -> np.ndarray:
        """Return ``page`` as 8-bit RGB, subsampled by ``stride``, after checking it against the training images."""
        scaler = self._spec.scaler
        height, width = page.dataset.shape
        size = (math.ceil(height / stride), math.ceil(width / stride))
        image = images.decode_tiff(page, scaler.band_count, size=size)
        expects_8_bits = not scaler.bands and not scaler.white_level
        if stride > 1 and expects_8_bits and image.pixels.dtype == np.uint16:
            raise ImageDecodeError("it has 16 bits per band, but the training images had 8")
        return visualization.convert_to_rgb8(self._spec.adapt_image(image))

    def _map_to_mask_values(self, labels: np.ndarray) -> np.ndarray:
        return labels if self._source_values is None else self._source_values[labels]

    def _open_output_dataset(self, kind: str, buffer: Any, source: Any) -> Any:
        """Open a rasterio dataset for writing in ``buffer``, with the size and georeferencing of ``source``."""
        import rasterio

        control_points, control_point_crs = source.gcps
        if control_points:
            georeferencing = {"gcps": control_points, "crs": control_point_crs or rasterio.CRS()}
        else:
            georeferencing = {"transform": source.transform, "crs": source.crs}
        nodata = np.uint8(IGNORE_INDEX)
        if kind == "mask" and self._source_values is not None:
            nodata = self._source_values[IGNORE_INDEX]
        return buffer.open(
            driver="GTiff",
            width=source.width,
            height=source.height,
            count=len(self._spec.classes) if kind == "probabilities" else 1,
            dtype=nodata.dtype,
            nodata=int(nodata),
            rpcs=source.rpcs,
            tiled=True,
            compress="deflate",
            bigtiff="if_safer",
            photometric="minisblack",
            **georeferencing,
        )

    def _write_metadata(self, kind: str, dataset: Any, source: Any) -> None:
        control_points, _ = source.gcps
        source_tags = source.tags()
        # GDAL has already shifted control points to pixel corners, and this tag would shift them again.
        if "AREA_OR_POINT" in source_tags and not control_points:
            dataset.update_tags(AREA_OR_POINT=source_tags["AREA_OR_POINT"])
        class_names = self._spec.names
        if kind == "probabilities":
            dataset.descriptions = class_names
        elif kind == "mask":
            values = self._map_to_mask_values(np.arange(len(class_names)))
            dataset.update_tags(**{f"class_{value}": name for value, name in zip(values, class_names, strict=True)})
            if self._source_values is None:
                palette = build_palette(self._spec.classes).tolist()
                dataset.write_colormap(1, {label: tuple(color) for label, color in enumerate(palette)})
