"""Tests of predictions in the LabelMe and COCO formats."""

import json
from pathlib import Path

import numpy as np
import pytest

import segcore
from segcore import UserError
from segcore.inference.polygon_export import build_labelme_document
from tests.fixtures.samples import make_image_from_mask, read_prepared_samples, save_image


@pytest.mark.parametrize("output_format", ["labelme", "coco"])
def test_predicted_polygons_round_trip_through_prepare(trained, data, photos, output_format):
    assert segcore.predict(trained["run"], photos / "images", "out", format=output_format)["failed"] == {}
    # The second call reuses the masks, and must still leave complete annotations.
    assert segcore.predict(trained["run"], photos / "images", "out", format=output_format)["kept"] == 20

    manifest = segcore.prepare([data, "out"], "merged")
    assert manifest.names == list(trained["per_class_iou"])
    new_samples = [sample for name, sample in read_prepared_samples("merged").items() if "/" not in name]
    assert len(new_samples) == 20
    model = segcore.load(trained["run"])
    assert np.mean([model.predict(sample.image) == sample.mask for sample in new_samples]) > 0.95


def test_labelme_polygons_preserve_holes():
    radii = np.hypot(*(np.mgrid[:90, :90] - 45))
    rings = ((radii // 10 % 2 == 1) & (radii < 40)).astype(np.uint8)
    save_image(Path("in/a.png"), make_image_from_mask(rings))
    Path("in/a.json").write_text(json.dumps(build_labelme_document(rings, ["background", "ring"], "a.png")))
    segcore.prepare("in", "shards")
    assert (read_prepared_samples("shards")["a.png"].mask == rings).mean() > 0.97


def test_edited_labelme_file_is_not_overwritten(trained, raw):
    image_path = raw / "val/images/000.png"
    segcore.predict(trained["run"], image_path, "out", format="labelme")
    document = json.loads(Path("out/000.json").read_text())
    document["shapes"].pop()
    Path("out/000.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"000\.json"):
        segcore.predict(trained["run"], image_path, "out", format="labelme")
