"""Each mask encoding yields the expected labels, or an error that names the cause."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import segcore
from segcore import UserError
from tests.fixtures.samples import (
    SAMPLE_COLORS,
    SHARED_DIRECTORY,
    make_block_mask,
    make_image_from_mask,
    read_prepared_samples,
    save_image,
)

LABELS = np.array([make_block_mask(seed, (64, 64)) for seed in range(4)])
COLOR_TABLE = "name,r,g,b\nred,200,30,30\ngreen,30,200,30\nblue,30,30,200\n"
VALUE_TABLE = "name,value\na,0\nb,1\nc,2"
GRAY_LEVELS = np.uint8([0, 128, 255])
AERIAL_DIRECTORY = SHARED_DIRECTORY / "data/aerial"
AERIAL_TABLE = """name,color,ignore
building,3C1098,
land,8429F6,
road,6EC1E4,
vegetation,FEDD3A,
water,E2A929,
unlabelled,9B9B9B,1"""

requires_aerial_data = pytest.mark.skipif(
    not AERIAL_DIRECTORY.is_dir(), reason="the aerial data is not beside the checkout"
)


def prepare_masks(masks, table=None, suffix=".png", labels=LABELS):
    """Prepare ``masks``, which are arrays or Pillow images, and return the manifest and the resulting labels."""
    for index, mask in enumerate(masks):
        save_image(Path(f"in/images/{index}.png"), make_image_from_mask(labels[index], index))
        save_image(Path(f"in/masks/{index}{suffix}"), mask)
    if table:
        Path("table.csv").write_text(table)
    manifest = segcore.prepare("in", "out", classes=Path("table.csv") if table else None)
    return manifest, np.array([sample.mask for _, sample in sorted(read_prepared_samples("out").items())])


def make_palette_mask(indices, palette):
    mask = Image.fromarray(indices)
    mask.putpalette(np.asarray(palette, np.uint8).tobytes())
    return mask


def make_palette_masks(palette, labels=LABELS):
    return [make_palette_mask(indices, palette) for indices in labels]


def make_permuted_palette_masks():
    """Return masks that display the same colors, but whose palettes list them in different orders."""
    masks = []
    for index, labels in enumerate(LABELS):
        permutation = np.roll(np.arange(3), index)
        masks.append(make_palette_mask(np.argsort(permutation).astype(np.uint8)[labels], SAMPLE_COLORS[permutation]))
    return masks


def make_binary_masks_with_stray_pixel():
    masks = (LABELS == 1) * np.uint8(255)
    masks[:, 0, 0] = 1
    return masks


def replace_in_last_mask(old_value, new_value):
    masks = LABELS.copy()
    masks[-1][masks[-1] == old_value] = new_value
    return masks


def blur_masks(masks):
    return [cv2.GaussianBlur(mask, (5, 5), 1) for mask in masks]


INDEX_MASKS = {
    "gray": LABELS,
    "three equal channels": np.stack([LABELS] * 3, axis=-1),
    "opaque alpha": np.stack([LABELS] * 3 + [np.full_like(LABELS, 255)], axis=-1),
    "16-bit": LABELS.astype(np.uint16),
    "32-bit tiff": LABELS.astype(np.int32),
    "palette": make_palette_masks(SAMPLE_COLORS),
    "gray ramp palette": make_palette_masks([(0, 0, 0), (90, 90, 90), (180, 180, 180)]),
    "gray optimized to a palette": make_palette_masks([(2, 2, 2), (1, 1, 1), (0, 0, 0)], 2 - LABELS),
    "gray and palette mixed": [
        make_palette_mask(labels, SAMPLE_COLORS) if index % 2 else labels for index, labels in enumerate(LABELS)
    ],
}


@pytest.mark.parametrize("table", [None, VALUE_TABLE], ids=["no table", "value table"])
@pytest.mark.parametrize("variant", INDEX_MASKS)
def test_index_masks_are_read_by_value(variant, table):
    suffix = ".tif" if variant == "32-bit tiff" else ".png"
    manifest, labels = prepare_masks(INDEX_MASKS[variant], table, suffix)
    assert len(manifest.classes) == 3
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize(
    "masks",
    [
        pytest.param(SAMPLE_COLORS[LABELS], id="rgb"),
        pytest.param(make_permuted_palette_masks(), id="permuted palettes"),
        pytest.param(INDEX_MASKS["palette"], id="palette"),
        pytest.param(LABELS, id="row indices"),
    ],
)
def test_color_table_applies_to_color_and_index_masks(masks):
    manifest, labels = prepare_masks(masks, COLOR_TABLE)
    assert manifest.names == ["red", "green", "blue"]
    np.testing.assert_array_equal(labels, LABELS)


def test_differing_palettes_are_read_by_color_without_table():
    manifest, labels = prepare_masks(make_permuted_palette_masks())
    class_colors = np.array([class_info.colour for class_info in manifest.classes])
    np.testing.assert_array_equal(class_colors[labels], SAMPLE_COLORS[LABELS])


@pytest.mark.parametrize(
    "table", [None, "name,value\nback,0\nfore,1", "name,value\nback,0\nfore,255", "name,color\nb,#000000\nf,#FF0000"]
)
@pytest.mark.parametrize("foreground", [np.uint8(255), np.True_, np.uint8([255] * 3)], ids=["gray", "1-bit", "rgb"])
def test_foreground_of_binary_mask_is_never_ignored(foreground, table):
    expected = LABELS == 1
    manifest, labels = prepare_masks(np.multiply.outer(expected, foreground), table, labels=expected)
    assert len(manifest.classes) == 2
    np.testing.assert_array_equal(labels, expected)


def test_255_among_class_indices_is_ignored():
    label_by_block_value = np.uint8([*range(19), 20, 255])
    expected = [label_by_block_value[make_block_mask(seed, (64, 64), 21)] for seed in range(4)]
    manifest, labels = prepare_masks(expected, labels=expected)
    assert len(manifest.classes) == 21
    assert manifest.splits["train"].ignored > 0
    np.testing.assert_array_equal(labels, expected)


def test_few_unlisted_pixels_are_ignored_and_reported():
    masks = SAMPLE_COLORS[LABELS]
    masks[2, 0, :2] = (1, 2, 3)
    manifest, labels = prepare_masks(masks, COLOR_TABLE)
    assert (labels == 255).sum() == 2
    (note,) = [note for note in manifest.notes if "2 of 16,384 pixels" in note]
    assert "#010203 (as in masks/2.png)" in note


def test_wrong_table_is_rejected_with_usable_template():
    masks = make_permuted_palette_masks()
    with pytest.raises(UserError, match=r"100\.0% of the mask pixels") as error:
        prepare_masks(masks, "name,color\na,#111111\nb,#123456\nc,#654321")
    template = str(error.value).partition("--classes:")[2]
    assert "#C81E1E" in template
    manifest, _ = prepare_masks(masks, template)
    assert len(manifest.classes) == 3


def test_color_table_keeps_white_as_foreground_despite_stray_pixel():
    _, labels = prepare_masks(make_binary_masks_with_stray_pixel(), "name,color\nback,#000000\nfore,#FFFFFF")
    np.testing.assert_array_equal(labels == 1, LABELS == 1)


@pytest.mark.parametrize(
    ("masks", "table"),
    [
        pytest.param(SAMPLE_COLORS[LABELS], COLOR_TABLE, id="color"),
        pytest.param(GRAY_LEVELS[np.roll(LABELS, 3, axis=(1, 2))], None, id="gray"),
    ],
)
def test_multiclass_jpeg_masks_are_rejected(masks, table):
    with pytest.raises(UserError, match="JPEG"):
        prepare_masks(masks, table, suffix=".jpg")
    assert not Path("out/manifest.json").exists()


@pytest.mark.parametrize(
    ("masks", "table", "message"),
    [
        pytest.param(blur_masks(SAMPLE_COLORS[LABELS]), COLOR_TABLE, "smoothed", id="blurred color"),
        pytest.param(blur_masks(GRAY_LEVELS[LABELS]), None, "smoothed", id="blurred gray"),
        pytest.param(GRAY_LEVELS[LABELS], None, "not class indices", id="spread gray levels"),
        pytest.param(make_binary_masks_with_stray_pixel(), None, "is 255 the foreground", id="stray pixel"),
        pytest.param(
            (LABELS == 1) * np.uint8([1, 255, 1, 255])[:, None, None], None, "is 255 the foreground", id="1 or 255"
        ),
        pytest.param((LABELS == 1) * np.uint8(255), VALUE_TABLE, "what 255 is", id="255 not in table"),
        pytest.param(replace_in_last_mask(2, 7), VALUE_TABLE, "masks/3.png: no class has the value 7", id="value 7"),
        pytest.param(replace_in_last_mask(2, 200), COLOR_TABLE, "3.png: no class has the value 200", id="value 200"),
        pytest.param(make_permuted_palette_masks(), VALUE_TABLE, "lists no colors", id="table without colors"),
        pytest.param(np.zeros_like(LABELS), None, "nothing to learn", id="constant"),
    ],
)
def test_ambiguous_masks_are_rejected(masks, table, message):
    with pytest.raises(UserError, match=message):
        prepare_masks(masks, table)
    assert not Path("out/manifest.json").exists()


def test_rows_with_same_name_are_merged_and_ignored_rows_are_not_classes():
    manifest, labels = prepare_masks(LABELS, "name,value,ignore\nthing,0,\nrest,3,\nthing,2,no\nedge,1,yes")
    assert manifest.names == ["thing", "rest"]
    np.testing.assert_array_equal(labels, np.uint8([0, 255, 0])[LABELS])


@requires_aerial_data
def test_aerial_masks_are_rejected_with_their_incorrect_bundled_table():
    with pytest.raises(UserError, match=r"(?s)not in classes\.json.*#8429F6"):
        segcore.prepare(AERIAL_DIRECTORY, "out")


@requires_aerial_data
def test_aerial_masks_are_read_with_corrected_table():
    Path("table.csv").write_text(AERIAL_TABLE)
    manifest = segcore.prepare(AERIAL_DIRECTORY, "out", classes="table.csv")
    assert any(note.startswith("306 of") for note in manifest.notes)
    samples = read_prepared_samples("out")
    assert len(samples) == 27
    class_colors = np.array([class_info.colour for class_info in manifest.classes])
    for name, sample in samples.items():
        mask_path = AERIAL_DIRECTORY / name.replace("images", "masks").replace(".jpg", ".png")
        expected = np.array(Image.open(mask_path).convert("RGB"))
        is_labeled = sample.mask != 255
        np.testing.assert_array_equal(class_colors[sample.mask[is_labeled]], expected[is_labeled])
