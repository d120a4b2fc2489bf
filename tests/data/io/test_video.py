import pickle
import sys

import numpy as np
import pytest

from segcore.data.io import video as video_module
from segcore.data.io.video import is_video, open_video
from segcore.errors import ImageDecodeError, UserError
from segcore.storage import parse_storage_path
from tests.fixtures.videos import make_numbered_frames, make_source_file, read_frame_number, write_video

FRAME_COUNT = 40
CODECS = {
    "clip.mp4": "libx264",
    "clip.mkv": "libx264",
    "clip.ts": "libx264",
    "h264.avi": "libx264",
    "clip.avi": "mpeg4",
    "clip.mov": "mpeg4",
    "clip.webm": "libvpx-vp9",
    "clip.mpg": "mpeg2video",
}


@pytest.fixture(scope="module", params=CODECS)
def video(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / request.param
    return open_video(make_source_file(write_video(path, make_numbered_frames(FRAME_COUNT), CODECS[request.param])))


def list_frame_numbers(frames):
    return [read_frame_number(frame.pixels) for frame in frames]


class TestEveryFormat:
    def test_is_recognized_as_video(self, video):
        assert is_video(video.file)

    def test_reports_frame_count_rate_and_size(self, video):
        assert (video.frame_count, video.frame_rate, video.height, video.width) == (FRAME_COUNT, 25, 32, 48)

    def test_iterates_from_any_index(self, video):
        for start in range(0, FRAME_COUNT + 1, 3):
            assert list_frame_numbers(video.iter_frames(start)) == list(range(start, FRAME_COUNT))

    def test_samples_evenly(self, video):
        assert list_frame_numbers(video.sample_frames(4)) == [5, 15, 25, 35]

    def test_sampling_repeats_no_frame(self, video):
        assert [frame.frame_index for frame in video.sample_frames(1000)] == list(range(FRAME_COUNT))

    def test_is_picklable(self, video):
        assert list_frame_numbers(pickle.loads(pickle.dumps(video)).iter_frames(9, 11)) == [9, 10]


def test_variable_frame_rate_keeps_display_times():
    milliseconds = [500 + index**2 * 10 for index in range(30)]
    video = open_video(make_source_file(write_video("clip.mp4", make_numbered_frames(30), milliseconds=milliseconds)))
    for index in range(30):
        (frame,) = video.read_frames([index])
        assert (read_frame_number(frame.pixels), frame.seconds) == (index, pytest.approx(index**2 / 100))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(degrees, is_mirrored):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :16] = 255
    video = open_video(make_source_file(write_video("clip.mp4", [pixels], rotation=(degrees, is_mirrored))))
    expected = np.rot90(pixels, degrees // 90)
    if is_mirrored:
        expected = expected[:, ::-1]
    np.testing.assert_array_equal(next(video.iter_frames()).pixels > 127, expected > 127)


def test_odd_frame_size_is_kept():
    video = open_video(make_source_file(write_video("clip.mp4", make_numbered_frames(2, 33, 47))))
    assert next(video.iter_frames()).pixels.shape == (33, 47, 3)


def test_reads_from_s3(bucket):
    path = parse_storage_path(bucket) / "clip.mp4"
    path.write(write_video("clip.mp4", make_numbered_frames(20)).read_bytes())
    assert list_frame_numbers(open_video(make_source_file(path)).iter_frames(17)) == [17, 18, 19]


class TestUnusableFiles:
    @pytest.mark.parametrize(("content", "message"), [(b"", "empty"), (b"some text" * 100, "not a video")])
    def test_other_content_is_rejected(self, tmp_path, content, message):
        (tmp_path / "clip.mp4").write_bytes(content)
        with pytest.raises(ImageDecodeError, match=message):
            open_video(make_source_file("clip.mp4"))

    @pytest.mark.parametrize("container_options", [None, {"movflags": "faststart"}])
    def test_truncated_file_is_rejected(self, container_options):
        path = write_video("clip.mp4", make_numbered_frames(FRAME_COUNT), container_options=container_options)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
        with pytest.raises(ImageDecodeError, match="truncated"):
            open_video(make_source_file(path))

    def test_playlist_is_rejected(self, tmp_path):
        write_video("other.mp4", make_numbered_frames(2))
        (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
        with pytest.raises(ImageDecodeError, match="not a video"):
            open_video(make_source_file("clip.mp4"))

    def test_oversized_frames_are_rejected(self, monkeypatch):
        monkeypatch.setattr(video_module, "MAX_FRAME_PIXELS", 1000)
        with pytest.raises(ImageDecodeError, match="32×48 is past the limit"):
            open_video(make_source_file(write_video("clip.mp4", make_numbered_frames(2))))

    def test_missing_library_is_a_user_error(self, monkeypatch):
        path = write_video("clip.mp4", make_numbered_frames(2))
        monkeypatch.setitem(sys.modules, "av", None)
        with pytest.raises(UserError, match="pip install av"):
            open_video(make_source_file(path))
