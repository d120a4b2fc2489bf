"""Generates synthetic street scenes, so that every command can be tried without a download."""

from pathlib import Path

import cv2
import numpy as np

from segcore.data.io.images import encode_png

VERSION = 1  # It is part of the cache key. Increment it when the scenes change.
HEIGHT = 128
WIDTH = 192
SCENE_COUNTS = {"train": 240, "val": 32}
CLASS_COLORS = {
    "sky": "#87BEEB",
    "building": "#8C5A46",
    "road": "#804080",
    "pavement": "#D9B3E6",
    "tree": "#4F9A2F",
    "car": "#1E3CC8",
    "person": "#E6283C",
}


def generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an image and its labels. Objects have random colors, so a model must use their shape and position."""
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)

    def draw_polygon(name: str, points: object, color: object, color_std: float = 12) -> None:
        polygons = [np.array(points, np.int32)]
        cv2.fillPoly(image, polygons, np.clip(rng.normal(np.array(color), color_std), 0, 255).tolist())
        cv2.fillPoly(labels, polygons, list(CLASS_COLORS).index(name))

    def make_rectangle(left: float, top: float, right: float, bottom: float) -> list[tuple[float, float]]:
        return [(left, top), (right, top), (right, bottom), (left, bottom)]

    def make_circle(x: float, y: float, radius: float) -> np.ndarray:
        return cv2.ellipse2Poly((int(x), int(y)), (int(radius), int(radius)), 0, 0, 360, 20)

    horizon = rng.uniform(0.45, 0.6) * HEIGHT
    center = rng.uniform(0.35, 0.65) * WIDTH
    draw_polygon("sky", make_rectangle(0, 0, WIDTH, horizon), (160, 195, 235))
    draw_polygon("pavement", make_rectangle(0, horizon, WIDTH, HEIGHT), (165, 160, 150), 6)
    draw_polygon(
        "road",
        [(center - 14, horizon), (center + 14, horizon), (center + 95, HEIGHT), (center - 95, HEIGHT)],
        (75, 75, 80),
        4,
    )
    for y in np.arange(horizon + 4, HEIGHT, 16):
        draw_polygon("road", make_rectangle(center - 1, y, center, y + 7), (230, 230, 220), 4)
    for left in rng.uniform(-20, WIDTH, rng.integers(4, 8)):
        right = left + rng.uniform(20, 45)
        top = horizon - rng.uniform(22, 58)
        draw_polygon("building", make_rectangle(left, top, right, horizon), (150, 125, 110), 30)
        for x in np.arange(left + 4, right - 5, 8):
            for y in np.arange(top + 4, horizon - 8, 9):
                draw_polygon("building", make_rectangle(x, y, x + 3, y + 4), (60, 70, 90))
    for x in rng.uniform(0, WIDTH, rng.integers(1, 4)):
        draw_polygon("tree", make_rectangle(x - 1, horizon - 12, x + 1, horizon + 5), (85, 60, 35))
        draw_polygon("tree", make_circle(x, horizon - 20, rng.uniform(9, 15)), (55, 120, 50), 15)
    # Distant objects are drawn first, so that near ones occlude them.
    for y in np.sort(rng.uniform(horizon + 12, HEIGHT, rng.integers(3, 7))):
        size = 4 + (y - horizon) / 6
        color = rng.uniform(20, 235, 3)
        if rng.random() < 0.5:
            x = center + rng.uniform(-0.9, 0.9) * (y - horizon)
            draw_polygon("car", make_rectangle(x - 1.5 * size, y - size, x + 1.5 * size, y), color)
            draw_polygon(
                "car",
                [
                    (x - size, y - size),
                    (x - 0.6 * size, y - 1.7 * size),
                    (x + 0.6 * size, y - 1.7 * size),
                    (x + size, y - size),
                ],
                (50, 70, 90),
            )
            for wheel in (x - size, x + size):
                draw_polygon("car", make_circle(wheel, y, size / 3), (20, 20, 20), 4)
        else:
            x = rng.uniform(0, WIDTH)
            draw_polygon("person", make_rectangle(x - size / 4, y - size, x + size / 4, y), (45, 50, 80))
            draw_polygon("person", make_rectangle(x - size / 3, y - 2 * size, x + size / 3, y - size), color)
            draw_polygon("person", make_circle(x, y - 2.3 * size, size / 3 + 1), (205, 160, 130), 20)
    exposed_image = cv2.GaussianBlur(image, (3, 3), 0.6) * rng.uniform(0.7, 1.15) + rng.normal(0, 5, image.shape)
    return exposed_image.clip(0, 255).astype(np.uint8), labels


def generate_dataset(directory: Path) -> None:
    """Write the scenes into ``directory``, as images, masks and a class table."""
    rng = np.random.default_rng(VERSION)
    for split, count in SCENE_COUNTS.items():
        for role in ("images", "masks"):
            (directory / split / role).mkdir(parents=True)
        for index in range(count):
            for role, pixels in zip(("images", "masks"), generate_scene(rng), strict=True):
                (directory / split / role / f"synthetic-{index:03}.png").write_bytes(encode_png(pixels))
    rows = [f"{name},{value},{color}" for value, (name, color) in enumerate(CLASS_COLORS.items())]
    (directory / "classes.csv").write_text("\n".join(["name,value,color", *rows]))
