"""Tests of scoring images in batches, as a GPU does."""

import segcore
from segcore.evaluation import scoring


def test_batched_scoring_equals_single_image_scoring(trained, monkeypatch):
    expected = segcore.evaluate(trained["run"], split="all", precision="fp32", flip=True)
    monkeypatch.setattr(scoring, "get_chunk_size", lambda _: 4)
    actual = segcore.evaluate(trained["run"], split="all", precision="fp32", flip=True)
    assert actual["confusion_matrix"] == expected["confusion_matrix"]
    assert [image["name"] for image in actual["worst"]] == [image["name"] for image in expected["worst"]]
