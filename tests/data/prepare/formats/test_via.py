"""Reading VIA's JSON, and selecting the attribute that holds the class."""

import numpy as np
import pytest

import segcore
from segcore import UserError
from segcore.labels import IGNORE_INDEX
from tests.fixtures.annotations import TRIANGLE, make_labelme_document
from tests.fixtures.samples import read_prepared_samples
from tests.fixtures.source_files import write_file, write_images

RECTANGLE = {"name": "rect", "x": 4, "y": 2, "width": 10, "height": 6}
POLYGON = {"name": "polygon", "all_points_x": [4, 14, 14, 4], "all_points_y": [2, 2, 8, 8]}
AMBIGUOUS_ATTRIBUTES = ({"species": "oak", "health": "good"}, {"species": "elm", "health": "poor"})


def make_region(shape=RECTANGLE, **attributes):
    return {"shape_attributes": shape, "region_attributes": attributes}


def make_export(regions):
    return {"a.png100": {"filename": "a.png", "size": 100, "regions": regions, "file_attributes": {}}}


def make_regions(attributes):
    return [make_region(RECTANGLE | {"x": 2 * index, "width": 2}, **item) for index, item in enumerate(attributes)]


def prepare_document(document, **options):
    write_images("a.png")
    write_file("via.json", document)
    return segcore.prepare("in", "out", **options)


def prepare_mask(regions):
    prepare_document(make_export(regions))
    return read_prepared_samples("out")["a.png"].mask


@pytest.mark.parametrize(
    "regions",
    [[make_region(RECTANGLE)], [make_region(POLYGON)], {"0": make_region(POLYGON)}],
    ids=["rect", "polygon", "version-1"],
)
def test_integer_coordinates_are_pixel_corners(regions):
    mask = prepare_mask(regions)
    expected_mask = np.zeros_like(mask)
    expected_mask[2:8, 4:14] = 1
    np.testing.assert_array_equal(mask, expected_mask)


@pytest.mark.parametrize(
    ("shape", "radii"),
    [({"name": "circle", "r": 9}, (9, 9)), ({"name": "ellipse", "rx": 12, "ry": 4, "theta": 0.5}, (12, 4))],
)
def test_ellipse_angle_is_in_radians(shape, radii):
    mask = prepare_mask([make_region(shape | {"cx": 24, "cy": 20})])
    rows, columns = np.indices(mask.shape) + 0.5
    offsets = (columns - 24 + 1j * (rows - 20)) * np.exp(-0.5j)
    np.testing.assert_array_equal(mask, np.hypot(offsets.real / radii[0], offsets.imag / radii[1]) < 1)


def test_project_options_are_named_by_description():
    definitions = {"region": {"tree": {"type": "dropdown", "options": {"1": "oak", "elm": "A tall tree"}}}}
    images = make_export(make_regions([{"tree": "1"}, {"tree": "elm"}]))
    manifest = prepare_document({"_via_settings": {}, "_via_img_metadata": images, "_via_attributes": definitions})
    assert manifest.names == ["background", "elm", "oak"]


@pytest.mark.parametrize(
    ("attributes", "expected_names"),
    [
        ([{}], ["foreground"]),
        ([{"id": "7", "comment": ""}], ["foreground"]),
        ([{"species": "oak"}, {"species": "elm"}], ["elm", "oak"]),
        ([{"Label": "oak", "health": "good"}], ["oak"]),
        ([{"species": {"oak": True, "elm": False}}, {"species": {"oak": True, "elm": True}}], ["elm + oak", "oak"]),
    ],
    ids=["none", "metadata", "single", "conventional-name", "checkbox"],
)
def test_unambiguous_attribute_is_selected(attributes, expected_names):
    assert prepare_document(make_export(make_regions(attributes))).names[1:] == expected_names


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (AMBIGUOUS_ATTRIBUTES, r"species: 2 values, such as oak, elm\s+health: 2 values"),
        ([{"name": f"tree {index}"} for index in range(21)], "name: 21 values"),
    ],
    ids=["two-attributes", "identifier"],
)
def test_ambiguous_attribute_is_rejected(attributes, message):
    with pytest.raises(UserError, match=rf"(?s)which attribute.*{message}.*--classes"):
        prepare_document(make_export(make_regions(attributes)))


@pytest.mark.parametrize("names", [["poor", "good"], ["tree"]], ids=["attribute-values", "single-class"])
def test_class_table_resolves_ambiguity(names):
    write_file("../names.txt", "\n".join(["background", *names]))
    manifest = prepare_document(make_export(make_regions(AMBIGUOUS_ATTRIBUTES)), classes="names.txt")
    assert manifest.names[1:] == names


def test_class_table_in_source_names_numeric_values():
    write_file("classes.csv", "name,value\noak,11\nelm,12")
    manifest = prepare_document(make_export(make_regions([{"code": 11, "site": "x"}, {"code": 12, "site": "y"}])))
    assert manifest.names[1:] == ["oak", "elm"]


def test_region_without_class_is_ignored():
    mask = prepare_mask(make_regions([{"species": "oak"}, {}]))
    assert mask[2, :5].tolist() == [1, 1, IGNORE_INDEX, IGNORE_INDEX, 0]


def test_image_without_regions_is_unlabeled():
    write_images("a.png", "b.png")
    prepare_document(make_export([make_region()]) | {"b.png1": {"filename": "b.png", "regions": []}})
    assert read_prepared_samples("out").keys() == {"a.png"}


def test_project_and_identical_export_are_one_annotation():
    export = make_export([make_region()])
    write_file("project.json", {"_via_img_metadata": export})
    assert prepare_document(export).splits["train"].images == 1


def test_export_with_only_lines_is_rejected():
    with pytest.raises(UserError, match="types are not read: 1 polyline"):
        prepare_mask([make_region(POLYGON | {"name": "polyline"})])


@pytest.mark.parametrize("shape", [{"name": "rect"}, POLYGON | {"all_points_x": [1]}, "polygon"])
def test_invalid_shape_is_rejected(shape):
    with pytest.raises(UserError, match=r"via\.json is not valid VIA JSON"):
        prepare_mask([make_region(shape)])


def test_second_label_format_must_be_selected():
    write_file("a.json", make_labelme_document("a.png", ("leaf", "polygon", TRIANGLE)))
    export = make_export([make_region(species="oak")])
    with pytest.raises(UserError, match=r"another format.*--masks via\.json"):
        prepare_document(export)
    assert prepare_document(export, masks="via.json").names == ["background", "oak"]


def test_csv_export_is_named_in_error():
    write_images("a.png", "b.png", "c.png")
    write_file("via.csv", "filename,region_shape_attributes,region_attributes\n")
    with pytest.raises(UserError, match=r"via\.csv may hold labels"):
        segcore.prepare("in", "out")
