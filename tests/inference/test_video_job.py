"""Tests of ``segcore.predict`` on video files."""

import csv
import json
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import segcore
from segcore.data.io.video import open_video
from segcore.errors import UserError
from segcore.inference import overlay_video
from segcore.inference.output_paths import PredictOptions, plan_outputs
from segcore.inference.prediction_writer import PredictionWriter
from segcore.storage import parse_storage_path
from tests.fixtures.samples import make_block_mask, make_image_from_mask, run_cli_json, save_image
from tests.fixtures.services import BIN_DIRECTORY, ManagedProcess, wait_until
from tests.fixtures.videos import make_source_file, write_video

FRAME_COUNT = 6
OVERLAY_PATH = Path("out/overlays/clip.mp4")


def write_clip(path="videos/clip.mp4", frame_count=FRAME_COUNT, size=(40, 48), **options):
    frames = [make_image_from_mask(make_block_mask(seed, size)) for seed in range(frame_count)]
    return write_video(path, frames, **options).absolute()


def read_rows():
    return list(csv.DictReader(Path("out/areas.csv").read_text().splitlines()))


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize("options", [{}, {"threshold": 0.6, "min_area": 70}], ids=str)
def test_masks_match_loaded_model(trained, options):
    clip = write_clip(rotation=(90,))
    segcore.predict(trained["run"], clip, "out", overlays=False, **options)
    frames = [frame.pixels for frame in open_video(make_source_file(clip)).iter_frames()]
    masks = [np.array(Image.open(f"out/clip/{index:06d}.png")) for index in range(FRAME_COUNT)]
    np.testing.assert_array_equal(masks, segcore.load(trained["run"]).predict(frames, **options))


def test_directory_gives_one_row_per_image_and_frame(trained):
    write_clip(frame_count=2)
    save_image(Path("videos/clip.png"), make_image_from_mask(make_block_mask(0)))
    segcore.predict(trained["run"], "videos", "out", overlays=False)
    assert [(row["mask"], row["frame"], row["seconds"]) for row in read_rows()] == [
        ("clip/000000.png", "0", "0.0"),
        ("clip/000001.png", "1", "0.04"),
        ("clip.png", "", ""),
    ]


def test_video_does_not_share_outputs_with_numbered_images():
    write_clip(frame_count=1)
    save_image(Path("videos/clip/000000.png"), make_image_from_mask(make_block_mask(0)))
    items = plan_outputs([parse_storage_path("videos")], parse_storage_path("out"), PredictOptions())
    assert sorted(item.stem for item in items) == ["clip.mp4", "clip/000000"]


def test_overlay_of_odd_size_and_variable_rate_is_standard_h264(trained):
    milliseconds = [0, 40, 50, 300, 340, 1000]
    segcore.predict(trained["run"], write_clip(size=(41, 47), milliseconds=milliseconds), "out")
    with av.open(OVERLAY_PATH) as container:
        decoder = container.streams.video[0].cctx
        assert (decoder.name, decoder.pix_fmt, decoder.width) == ("h264", "yuv420p", 48)
        assert [round(1000 * frame.time) for frame in container.decode(video=0)] == milliseconds


def test_interrupted_call_resumes_with_the_same_outputs(trained, monkeypatch):
    clip = write_clip()
    segcore.predict(trained["run"], clip, "expected")
    write_prediction = PredictionWriter.write_prediction

    def interrupt_at_frame_4(writer, pending, *args):
        if pending.item.frame_index >= 4:
            raise KeyboardInterrupt
        return write_prediction(writer, pending, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PredictionWriter, "write_prediction", interrupt_at_frame_4)
        segcore.predict(trained["run"], clip, "out")
    assert segcore.predict(trained["run"], clip, "out")["videos"][str(clip)]["kept"] == 4
    assert Path("out/areas.csv").read_text() == Path("expected/areas.csv").read_text()
    assert open_video(make_source_file(OVERLAY_PATH)).frame_count == FRAME_COUNT


def test_up_to_date_overlay_is_not_encoded_again(trained, run_cli):
    clip = write_clip()
    segcore.predict(trained["run"], clip, "out")
    modified_time = OVERLAY_PATH.stat().st_mtime_ns
    _, output = run_cli("predict", trained["run"], clip, "--out", "out")
    assert "Wrote 0 masks to out; 6 already up to date" in output
    assert OVERLAY_PATH.stat().st_mtime_ns == modified_time


def test_modified_overlay_is_not_replaced(trained):
    clip = write_clip()
    segcore.predict(trained["run"], clip, "out")
    OVERLAY_PATH.write_bytes(OVERLAY_PATH.read_bytes().replace(b"isom", b"mp42"))
    with pytest.raises(UserError, match="was not written by segcore"):
        segcore.predict(trained["run"], clip, "out")


def test_stale_frames_and_overlay_are_deleted(trained):
    segcore.predict(trained["run"], write_clip(), "out")
    segcore.predict(trained["run"], write_clip(frame_count=2), "out", overlays=False)
    assert list_names("out/clip") == ["000000.png", "000001.png"]
    assert not OVERLAY_PATH.exists()


def test_unreadable_video_does_not_stop_others(trained):
    clip = write_clip()
    Path("videos/broken.mp4").write_bytes(clip.read_bytes()[:2000])
    result = segcore.predict(trained["run"], "videos", "out", overlays=False)
    assert list(result["failed"]) == [str(clip.with_name("broken.mp4"))]
    assert result["masks"] == {str(clip): str(Path("out/clip").absolute())}


def test_damaged_frame_fails_the_video_and_keeps_earlier_frames(trained):
    clip = write_clip(frame_count=24)
    with av.open(clip) as container:
        entry = container.streams.video[0].index_entries[20]
        start = entry.pos
        size = entry.size
    content = bytearray(clip.read_bytes())
    content[start : start + size] = bytes(size)
    clip.write_bytes(content)
    assert "damaged" in segcore.predict(trained["run"], clip, "out")["failed"][str(clip)]
    assert Path("out/clip/000000.png").exists()
    assert not OVERLAY_PATH.exists()


def test_polygon_format_writes_each_frame_as_an_image(trained):
    segcore.predict(trained["run"], write_clip(frame_count=1), "out", format="labelme")
    assert json.loads(Path("out/clip/000000.json").read_text())["imagePath"] == "000000.png"
    assert Image.open("out/clip/000000.png").mode == "RGB"


@pytest.mark.parametrize("part_bytes", [overlay_video.UPLOAD_PART_BYTES, 1], ids=["bytes", "memory_map"])
def test_reads_and_writes_s3(trained, bucket, monkeypatch, part_bytes):
    monkeypatch.setattr(overlay_video, "UPLOAD_PART_BYTES", part_bytes)
    root = parse_storage_path(bucket)
    (root / "clip.mp4").write(write_clip(frame_count=2).read_bytes())
    segcore.predict(trained["run"], root / "clip.mp4", root / "out")
    assert overlay_video.read_video_input_hash(root / str(OVERLAY_PATH))


@pytest.mark.slow
def test_killed_command_resumes_on_ray(trained):
    frame_count = 200
    clip = write_clip(frame_count=frame_count, size=(128, 128))
    args = ["predict", trained["run"], clip, "--out", "out"]
    with ManagedProcess([BIN_DIRECTORY / "segcore", *args], "predict.log"):
        wait_until(Path("out/clip/000005.png").exists)
    finished_count = len(list(Path("out/clip").glob("*.png")))
    assert finished_count < frame_count

    result = run_cli_json(*args, "--workers", 2)
    assert result["videos"][str(clip)]["kept"] == finished_count
    assert [int(row["frame"]) for row in read_rows()] == list(range(frame_count))
    assert open_video(make_source_file(OVERLAY_PATH)).frame_count == frame_count
    (frame,) = open_video(make_source_file(clip)).iter_frames(frame_count - 1)
    expected = segcore.load(trained["run"]).predict(frame.pixels)
    assert np.mean(np.array(Image.open(f"out/clip/{frame.frame_index:06d}.png")) == expected) > 0.99
