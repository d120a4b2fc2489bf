"""Each layout sample is either read correctly, or rejected with a message that names the cause."""

import numpy as np
import pytest

import segcore
from segcore import UserError
from tests.fixtures import layout_samples
from tests.fixtures.source_files import count_images_by_split


@pytest.mark.parametrize("name", layout_samples.SAMPLE_WRITERS)
def test_layout_sample_is_read_or_rejected(name, tmp_path):
    expected = layout_samples.write_sample(name, tmp_path / "in")
    sources = [tmp_path / "in" / subdirectory for subdirectory in expected.get("sources", [""])]
    try:
        manifest = segcore.prepare(sources, "out")
    except UserError as error:
        keywords = expected.get("error_keywords", expected.get("required_keywords", []))
        assert any(keyword in str(error) for keyword in keywords), error
        return

    splits = manifest.splits.values()
    pixel_counts = np.sum([split.pixels for split in splits], axis=0).tolist()
    pixel_counts_by_class = dict(zip(manifest.names, pixel_counts, strict=True))
    assert manifest.names == expected.get("classes", manifest.names)
    assert expected.get("pixels", {}).items() <= pixel_counts_by_class.items()
    assert expected.get("images", {}).items() <= count_images_by_split(manifest).items()
    if "ignored" in expected:
        assert sum(split.ignored for split in splits) == expected["ignored"]
    if "mean" in expected:
        assert manifest.mean == pytest.approx(expected["mean"], abs=0.02)
    if "required_keywords" in expected:
        output = " ".join([manifest.layout, *manifest.notes])
        assert any(keyword in output for keyword in expected["required_keywords"])
