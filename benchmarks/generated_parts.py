"""Seeded generators of inspection images: textured surfaces with distractors, and defects of 3 to 30 pixels.

The two materials share no texture, distractor or defect type. Tune the automatic plan on ``metal`` only, so
that ``fabric`` measures how it generalizes.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

IMAGE_SIDE = 128
MIN_DEFECT_LENGTH = 3
MAX_DEFECT_LENGTH = 30
SUPERSAMPLING = 4  # Shapes are drawn at this multiple of the resolution, which antialiases them.
MIN_LABEL_COVERAGE = 0.4  # A pixel is labeled as a defect if the defect covers this fraction of it.


class Material(NamedTuple):
    """``draw_surface`` returns a float32 BGR image. ``add_defect`` changes it in place, and returns its coverage."""

    draw_surface: Callable[[np.random.Generator, int], np.ndarray]
    add_defect: Callable[[np.random.Generator, np.ndarray], np.ndarray]
    extension: str


def draw_noise(rng: np.random.Generator, side: int, sigma_x: float, sigma_y: float) -> np.ndarray:
    """Return blurred Gaussian noise with a standard deviation of 1."""
    noise = cv2.GaussianBlur(rng.standard_normal((side, side), np.float32), (0, 0), sigma_x, sigmaY=sigma_y)
    return (noise - noise.mean()) / noise.std()


def draw_ellipse(side: int, center: np.ndarray, length: float, width: float, degrees: float = 0) -> np.ndarray:
    """Return the fraction of each pixel that a filled ellipse covers."""
    canvas = np.zeros((SUPERSAMPLING * side, SUPERSAMPLING * side), np.uint8)
    box = (tuple(SUPERSAMPLING * center), (SUPERSAMPLING * length, SUPERSAMPLING * width), degrees)
    cv2.ellipse(canvas, box, (255,), cv2.FILLED)
    return cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32) / 255


def blend_color(image: np.ndarray, opacity: np.ndarray, color: np.ndarray | float) -> None:
    image += opacity[..., None] * (color - image)


def sample_defect_geometry(rng: np.random.Generator, side: int) -> tuple[np.ndarray, float]:
    """Return a defect's center, and its length from a log-uniform distribution."""
    length = MIN_DEFECT_LENGTH * (MAX_DEFECT_LENGTH / MIN_DEFECT_LENGTH) ** rng.random()
    return rng.uniform(4, side - 4, 2), length


def draw_metal(rng: np.random.Generator, side: int) -> np.ndarray:
    """Return brushed metal. Its distractors are drilled holes, stamped digits, dust and smudges."""
    gray = rng.uniform(110, 160) + 8 * draw_noise(rng, side, 10, 0.6) + 8 * draw_noise(rng, side, 25, 25)
    image = gray[..., None] * rng.uniform(0.97, 1.03, 3).astype(np.float32)
    for _ in range(rng.integers(3)):
        center = rng.uniform(0, side, 2)
        diameter = rng.uniform(9, 16)
        blend_color(image, draw_ellipse(side, center, diameter + 3, diameter + 3), 210)
        blend_color(image, draw_ellipse(side, center, diameter, diameter), 30)
    if rng.random() < 0.5:
        text = np.zeros((side, side), np.uint8)
        origin = rng.integers(10, side - 10, 2).tolist()
        cv2.putText(text, str(rng.integers(1000)), origin, cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255,), 1, cv2.LINE_AA)
        blend_color(image, text / 400, 50)
    for _ in range(rng.integers(8)):
        blend_color(image, draw_ellipse(side, rng.uniform(0, side, 2), 1.5, 1.5), rng.choice([80, 220]))
    for _ in range(rng.integers(3)):
        smudge = draw_ellipse(side, rng.uniform(0, side, 2), rng.uniform(10, 30), 10, rng.uniform(0, 180))
        image -= rng.uniform(10, 25) * cv2.GaussianBlur(smudge, (0, 0), 3)[..., None]
    return image


def add_metal_defect(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Add a pit, a scratch, a rust spot or a dent."""
    side = len(image)
    center, length = sample_defect_geometry(rng, side)
    degrees = rng.uniform(0, 180)
    contrast = rng.uniform(30, 70)
    kind = rng.choice(["pit", "scratch", "rust", "dent"])
    if kind == "scratch":
        coverage = draw_ellipse(side, center, max(length, 8), rng.uniform(1.2, 2.2), degrees)
        image += rng.choice([-1, 1]) * contrast * coverage[..., None]
        return coverage
    coverage = draw_ellipse(side, center, length, max(length * rng.uniform(0.4, 0.9), 2.5), degrees)
    if kind == "pit":
        image -= (contrast * coverage * (1 + 0.3 * draw_noise(rng, side, 0.7, 0.7)))[..., None]
    elif kind == "rust":
        blend_color(image, coverage * contrast / 100, np.array([40, 80, 150]))
    else:
        slope = (np.arange(side)[:, None] - center[1]) / (length / 4)
        image += (contrast * coverage * slope.clip(-1, 1))[..., None]
    return coverage


def draw_fabric(rng: np.random.Generator, side: int) -> np.ndarray:
    """Return dyed plain-weave fabric. Its distractors are printed dots, a stitched seam and folds."""
    rows, columns = np.mgrid[:side, :side].astype(np.float32)
    frequency = 2 * np.pi / rng.uniform(5, 7)
    skew = rng.uniform(-0.1, 0.1)
    warp_threads = np.sin(frequency * (columns + skew * rows) + 0.5 * draw_noise(rng, side, 8, 8))
    weft_threads = np.sin(frequency * (rows - skew * columns) + 0.5 * draw_noise(rng, side, 8, 8))
    shading = 1 + 0.16 * warp_threads * weft_threads + 0.04 * draw_noise(rng, side, 0.6, 6)
    dye = np.array([(160, 110, 80), (90, 130, 100), (100, 100, 165)])[rng.integers(3)] * rng.uniform(0.85, 1.15)
    image = np.tile(dye.astype(np.float32), (side, side, 1))
    if rng.random() < 0.5:
        x_offset, y_offset = rng.uniform(0, 40, 2)
        distances = np.hypot((columns + x_offset) % 40 - 20, (rows + y_offset) % 40 - 20)
        blend_color(image, (4 - distances).clip(0, 1), np.array([120, 205, 220]))
    if rng.random() < 0.4:
        distances = abs(rows - skew * columns - rng.uniform(0, side))
        blend_color(image, (1.5 - distances).clip(0, 1) * (columns % 10 < 6), 215)
    for _ in range(rng.integers(3)):
        fold = draw_ellipse(side, rng.uniform(0, side, 2), side, 5, rng.uniform(0, 180))
        shading *= 1 - 0.25 * cv2.GaussianBlur(fold, (0, 0), 2.5)
    return image * shading[..., None]


def add_fabric_defect(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Add a hole, a knot, a foreign thread or a patch without weave."""
    side = len(image)
    center, length = sample_defect_geometry(rng, side)
    mean_color = image.mean(axis=(0, 1))
    kind = rng.choice(["hole", "knot", "thread", "patch"])
    if kind == "thread":
        coverage = draw_ellipse(side, center, max(length, 6), 2, rng.choice([0, 90]) + rng.normal(0, 8))
        blend_color(image, 0.8 * coverage, rng.permutation([30, 60, 200]))
        return coverage
    if kind == "patch":
        length = max(length, 10)  # A smaller patch would not cover two periods of the weave.
    lobes = [
        draw_ellipse(side, center + length * rng.uniform(-0.15, 0.15, 2), 0.8 * length, max(length / 2, 2.5), degrees)
        for degrees in rng.uniform(0, 180, 3)
    ]
    coverage = np.max(lobes, axis=0)
    brightness = {"hole": rng.uniform(0.25, 0.6), "knot": rng.uniform(1.35, 1.6), "patch": rng.uniform(0.9, 1.1)}[kind]
    blend_color(image, coverage, brightness * mean_color)
    return coverage


MATERIALS = {
    "metal": Material(draw_metal, add_metal_defect, extension="png"),
    "fabric": Material(draw_fabric, add_fabric_defect, extension="jpg"),
}


def generate_part(material: Material, rng: np.random.Generator, is_defective: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 BGR image with sensor noise, and its mask. A defective part has one defect."""
    image = material.draw_surface(rng, IMAGE_SIDE)
    mask = np.zeros(image.shape[:2], np.uint8)
    if is_defective:
        mask[material.add_defect(rng, image) >= MIN_LABEL_COVERAGE] = 1
    image += rng.normal(0, 3, image.shape)
    return image.round().clip(0, 255).astype(np.uint8), mask


def write_parts(root: Path, material: Material, counts: Mapping[str, tuple[int, int]], seed: int = 0) -> Path:
    """Write a dataset to ``root``, and return it. ``counts`` maps each split to its good and defective part counts."""
    for split_index, (split, (good_count, defective_count)) in enumerate(counts.items()):
        (root / split / "images").mkdir(parents=True)
        (root / split / "masks").mkdir()
        for index in range(good_count + defective_count):
            rng = np.random.default_rng((seed, split_index, index))
            image, mask = generate_part(material, rng, is_defective=index >= good_count)
            cv2.imwrite(str(root / split / f"images/{split}-{index:04}.{material.extension}"), image)
            cv2.imwrite(str(root / split / f"masks/{split}-{index:04}.png"), mask)
    (root / "classes.txt").write_text("background\ndefect\n")
    return root
