"""Measures each class in a mask: its area, perimeter and centroid, and the width of its thinnest object."""

import math

import numpy as np

from segcore.labels import IGNORE_INDEX

# There is one record for each class in each mask. Manifests store arrays of this dtype as raw bytes.
RECORD_DTYPE = np.dtype(
    [
        ("row", "<u4"),  # The index of the sample.
        ("label", "u1"),
        ("area", "<f4"),  # The number of pixels.
        ("outline", "<f4"),  # The perimeter in pixels.
        ("x", "<f2"),  # The offset of the centroid from the image center, as a fraction of the width.
        ("y", "<f2"),  # The same offset as a fraction of the height.
        ("thinnest", "<f2"),  # The width of the thinnest object in pixels, or NaN if it is not measured.
    ]
)
MIN_SHRINKABLE_SIDE = 720  # Smaller masks are never downscaled automatically, so their objects are not measured.
MIN_OBJECT_AREA = 4  # A component with fewer pixels is a rasterization artifact, and not an object.
PERIMETER_PER_EDGE = math.pi / 4  # Counting pixel edges overestimates a perimeter by 4 / π, averaged over directions.


def measure_mask(mask: np.ndarray) -> np.ndarray:
    """Return one ``RECORD_DTYPE`` record for each class in the ``[H, W]`` ``mask``, with ``row`` set to zero.

    All sums are taken over runs, which are horizontal sequences of one label. A mask has far fewer runs than pixels.
    """
    height, width = mask.shape
    is_run_start = np.ones(mask.shape, bool)
    np.not_equal(mask[:, 1:], mask[:, :-1], out=is_run_start[:, 1:])
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=mask.size)
    run_labels = mask.ravel()[run_starts]
    rows, columns = np.divmod(run_starts, width)

    # The edges of a run are its ends inside the image, and its pixels that differ from the pixel below or above.
    run_edge_counts = (columns > 0).astype(np.int64) + (columns + run_lengths < width)
    vertical_changes = np.flatnonzero(mask[1:] != mask[:-1])
    for offset in (0, width):
        first_change_indices = np.searchsorted(vertical_changes + offset, run_starts)
        run_edge_counts += np.diff(first_change_indices, append=len(vertical_changes))

    areas = np.bincount(run_labels, run_lengths, minlength=IGNORE_INDEX + 1)
    labels = np.flatnonzero(areas[:IGNORE_INDEX])

    def sum_by_label(run_values: np.ndarray) -> np.ndarray:
        return np.bincount(run_labels, run_values)[labels]

    records = np.zeros(len(labels), RECORD_DTYPE)
    records["label"] = labels
    records["area"] = areas[labels]
    records["outline"] = PERIMETER_PER_EDGE * sum_by_label(run_edge_counts)
    records["x"] = sum_by_label(run_lengths * (columns + run_lengths / 2)) / areas[labels] / width - 0.5
    records["y"] = sum_by_label(run_lengths * (rows + 0.5)) / areas[labels] / height - 0.5
    records["thinnest"] = np.nan

    if min(height, width) >= MIN_SHRINKABLE_SIDE:
        run_components = _find_run_components(run_starts, run_labels, width)
        component_areas = np.bincount(run_components, run_lengths)
        component_perimeters = np.bincount(run_components, run_edge_counts) * PERIMETER_PER_EDGE
        component_widths = compute_width(component_areas, component_perimeters)
        component_widths[component_areas < MIN_OBJECT_AREA] = np.inf
        min_widths = np.full(IGNORE_INDEX + 1, float(max(height, width)))
        np.minimum.at(min_widths, run_labels, component_widths[run_components])
        records["thinnest"] = min_widths[labels]
    return records


def compute_width(area: np.ndarray, perimeter: np.ndarray) -> np.ndarray:
    """Return the width of a long strip that has this ``area`` and ``perimeter``."""
    return 2 * area / np.maximum(perimeter, 1)


def _find_run_components(run_starts: np.ndarray, run_labels: np.ndarray, width: int) -> np.ndarray:
    """Return the index of each run's 8-connected component."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # If two runs in adjacent rows touch, one of them starts in the column of a pixel of the other, or in the next one.
    rows, columns = np.divmod(run_starts, width)
    edges = []
    for offset in (-width - 1, -width, width - 1, width):
        positions = run_starts + offset
        neighbor_rows, neighbor_columns = np.divmod(positions, width)
        is_inside = (positions >= 0) & (neighbor_rows <= rows[-1])
        is_adjacent = (abs(neighbor_rows - rows) == 1) & (neighbor_columns <= columns)
        runs = np.flatnonzero(is_inside & is_adjacent)
        neighbors = np.searchsorted(run_starts, positions[runs], "right") - 1
        has_same_label = run_labels[runs] == run_labels[neighbors]
        edges.append(np.stack([runs, neighbors])[:, has_same_label])
    sources, targets = np.concatenate(edges, axis=1)
    run_count = len(run_starts)
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(run_count, run_count))
    return connected_components(graph, directed=False)[1]
