"""Tests that segcore overwrites and deletes only the unmodified files that it wrote."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import segcore
from segcore import UserError
from segcore.storage.output_signature import add_signature, read_input_hash
from tests.fixtures.samples import make_block_mask, save_image

FILE_HEADERS = {
    "png": b"\x89PNG" + bytes(40),
    "jpeg": b"\xff\xd8\xff\xe0\0\4JF",
    "json": b"{",
    "tiff": b"II*\0",
    "html": b"<!doctype html>",
}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*.*")}


@pytest.mark.parametrize("file_format", FILE_HEADERS)
def test_signature_is_valid_only_for_unmodified_content(file_format):
    for index in range(1000):
        input_hash = f"{index:016x}" if index % 4 else ""
        repeat_count = 150_000 if index == 1 else 9  # One file is longer than the header that is scanned.
        content = add_signature(FILE_HEADERS[file_format] + str(index).encode() * repeat_count, input_hash)
        assert read_input_hash(content) == input_hash
        assert read_input_hash(content + b" ") is None


def test_predict_overwrites_ground_truth_only_with_overwrite_flag(trained, photos, run_cli):
    command = ["predict", trained["run"], photos / "images", "--out", photos / "masks"]
    original_files = read_files(photos)
    exit_code, output = run_cli(*command)
    assert exit_code == 2
    assert "20 files" in output
    assert read_files(photos) == original_files
    exit_code, _ = run_cli(*command, "--overwrite")
    assert exit_code == 0


def test_predict_never_overwrites_its_inputs(trained, photos, run_cli):
    exit_code, _ = run_cli("predict", trained["run"], photos / "images", "--out", photos / "images", "--overwrite")
    assert exit_code == 2


def test_moved_prediction_is_recognized_until_edited(trained, photos):
    segcore.predict(trained["run"], photos / "images", "out")
    shutil.move("out", "moved")
    assert len(segcore.predict(trained["run"], photos / "images", "moved")["masks"]) == 20

    mask = Image.open("moved/003.png")
    metadata = PngImagePlugin.PngInfo()
    for key, text in mask.text.items():  # An image editor preserves the text chunk that holds the signature.
        metadata.add_text(key, text)
    mask.putpixel((0, 0), (mask.getpixel((0, 0)) + 1) % 3)
    mask.save("moved/003.png", pnginfo=metadata, compress_level=1)
    with pytest.raises(UserError, match=r"003\.png"):
        segcore.predict(trained["run"], photos / "images", "moved")


def test_predict_removes_stale_outputs_but_not_user_files(trained, photos):
    segcore.predict(trained["run"], photos / "images", "out")
    assert np.array(Image.open("out/overlays/001.jpg")).ndim == 3
    (photos / "images/000.png").write_bytes(b"corrupt")
    user_file = save_image(Path("out/overlays/002.jpg"), make_block_mask(0))
    old_temporary_file = Path("out/.0123.segcore-tmp")
    old_temporary_file.touch()
    os.utime(old_temporary_file, (0, 0))

    segcore.predict(trained["run"], photos / "images", "out", overlays=False)

    assert not Path("out/000.png").exists()
    assert not old_temporary_file.exists()
    assert list(Path("out/overlays").iterdir()) == [user_file]


@pytest.mark.parametrize(
    ("command", "filename"),
    [
        ("evaluate {run} --out .", "scores.json"),
        ("evaluate {run} --out .", "confusion_matrix.png"),
        ("export {run} --out model.onnx", "model.onnx"),
        ("inspect {data} --sheet photo.png", "photo.png"),
    ],
)
def test_command_does_not_overwrite_user_file(run_cli, trained, data, command, filename):
    Path(filename).write_text("user content")
    exit_code, _ = run_cli(*command.format(run=trained["run"], data=data).split())
    assert exit_code == 2
    assert Path(filename).read_text() == "user content"


# `export` is slow, so the export tests cover its repeated output.
@pytest.mark.parametrize("command", ["evaluate {run} --out .", "inspect {data} --sheet photo.png"])
def test_command_overwrites_its_previous_output(run_cli, trained, data, command):
    for _ in range(2):
        exit_code, _ = run_cli(*command.format(run=trained["run"], data=data).split())
        assert exit_code == 0


def test_csv_with_added_column_is_not_overwritten(trained):
    segcore.evaluate(trained["run"], out="out")
    path = Path("out/images.csv")
    edited_text = path.read_text().replace("split\n", "split,notes\n", 1)
    path.write_text(edited_text)
    with pytest.raises(UserError, match="has been modified"):
        segcore.evaluate(trained["run"], out="out")
    assert path.read_text() == edited_text
