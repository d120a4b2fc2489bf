"""Requests to a logged model, in Python and through a real ``mlflow models serve``."""

import base64
import io
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from PIL import Image

import segcore
from tests.fixtures.samples import make_block_mask, make_image_from_mask
from tests.fixtures.services import MlflowModelServer
from tests.fixtures.tracking import get_tracking_uri

IMAGE = make_image_from_mask(make_block_mask(0, (37, 53)))
OPTIONS = [{"threshold": 0.4}, {"min_area": 60}]


def encode_image(pixels, file_format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, **options)
    return buffer.getvalue()


def decode_mask(content):
    return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))


def encode_base64(content):
    return base64.b64encode(content).decode()


PNG_TEXT = encode_base64(encode_image(IMAGE))


@pytest.fixture(scope="module")
def segcore_model(original_project):
    return segcore.load(original_project.directory / "runs/a")


@pytest.fixture(scope="module")
def model_directory(original_project, tmp_path_factory):
    uri = f"runs:/{original_project.train_result['mlflow_run_id']}/model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri(original_project.directory / "runs"))
        return mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def mlflow_model(model_directory):
    return mlflow.pyfunc.load_model(model_directory)


@pytest.fixture(scope="module")
def server(model_directory, tmp_path_factory):
    with MlflowModelServer(model_directory, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.mark.parametrize("key", ["inputs", "instances"])
def test_server_answers_nested_lists_with_nested_lists(server, segcore_model, key):
    _, response = server.post_json({key: IMAGE[None].tolist()})
    assert response == {"predictions": [segcore_model.predict(IMAGE).tolist()]}


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": [PNG_TEXT]},
        {"inputs": PNG_TEXT},
        {"inputs": {"image": [PNG_TEXT]}},
        {"inputs": [base64.encodebytes(encode_image(IMAGE)).decode()]},
        {"instances": [PNG_TEXT]},
        {"dataframe_records": [{"image": PNG_TEXT}]},
    ],
    ids=["list", "scalar", "named", "wrapped-lines", "instances", "records"],
)
def test_server_answers_base64_png_with_base64_png(server, segcore_model, body):
    _, response = server.post_json(body)
    (mask_text,) = response["predictions"]
    np.testing.assert_array_equal(decode_mask(base64.b64decode(mask_text, validate=True)), segcore_model.predict(IMAGE))


def test_server_accepts_files_of_different_formats_and_sizes(server, segcore_model):
    Path("a.jpg").write_bytes(encode_image(IMAGE, "JPEG"))
    Path("b.png").write_bytes(encode_image(IMAGE[:20, :30, 0]))
    filenames = ["a.jpg", "b.png"]

    _, response = server.post_json({"inputs": [encode_base64(Path(name).read_bytes()) for name in filenames]})

    for name, mask_text in zip(filenames, response["predictions"], strict=True):
        np.testing.assert_array_equal(decode_mask(base64.b64decode(mask_text)), segcore_model.predict(name))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_server_applies_params_to_files(server, segcore_model, options):
    expected = segcore_model.predict(IMAGE, **options)
    _, response = server.post_json({"inputs": [PNG_TEXT], "params": options})
    assert not np.array_equal(expected, segcore_model.predict(IMAGE))
    np.testing.assert_array_equal(decode_mask(base64.b64decode(response["predictions"][0])), expected)


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"inputs": [PNG_TEXT, "photos/a.png"]}, "index 1: it is not valid base64"),
        ({"inputs": [encode_base64(b"some text")]}, "not a PNG or JPEG"),
        ({"inputs": [encode_base64(encode_image(IMAGE)[:200])]}, "truncated"),
        ({"inputs": []}, "no images"),
        ({"inputs": IMAGE.tolist()}, "[37, 53, 3]"),
        ({"inputs": [[[[0, 0, 256]]]]}, "between 0 and 255"),
        ({"inputs": [[[[0, 0, 0.5]]]]}, "must be an integer"),
        ({"inputs": [[[[0, 0]]]]}, "2 bands"),
        ({"dataframe_records": [{"image": PNG_TEXT, "id": 1}]}, "2 columns"),
        ({"inputs": [PNG_TEXT], "params": {"threshold": 2.0}}, "threshold"),
        ({"inputs": [PNG_TEXT], "params": {"min_area": -1}}, "min_area"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_server_rejects_invalid_request_with_short_message(server, body, expected_message):
    status, response = server.post_json(body)
    assert status == 400
    assert expected_message in response["message"]
    assert len(response["message"]) < 300


@pytest.mark.parametrize(
    "wrap",
    [lambda content: [content], bytes, lambda content: pd.DataFrame({"image": [content]})],
    ids=["list", "scalar", "dataframe"],
)
def test_bytes_are_answered_with_bytes(mlflow_model, segcore_model, wrap):
    (mask,) = mlflow_model.predict(wrap(encode_image(IMAGE)))
    np.testing.assert_array_equal(decode_mask(mask), segcore_model.predict(IMAGE))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_params_apply_to_arrays(mlflow_model, segcore_model, options):
    (labels,) = mlflow_model.predict(IMAGE[None], params=options)
    np.testing.assert_array_equal(labels, segcore_model.predict(IMAGE, **options))


def test_mask_follows_exif_orientation(mlflow_model):
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation tag, with the value for a rotation by 90 degrees.
    (mask,) = mlflow_model.predict([encode_image(IMAGE, "JPEG", exif=exif)])
    assert decode_mask(mask).shape == (53, 37)


def test_object_array_of_images_is_accepted(mlflow_model, segcore_model):
    images = np.empty(2, dtype=object)
    images[:] = [IMAGE, IMAGE]
    np.testing.assert_array_equal(mlflow_model.predict(images)[1], segcore_model.predict(IMAGE))


def test_text_is_never_read_as_path(mlflow_model):
    Path("abcd").write_bytes(encode_image(IMAGE))
    with pytest.raises(MlflowException, match="not a PNG or JPEG"):
        mlflow_model.predict(["abcd"])


def test_model_consists_of_few_files(model_directory):
    """MLflow uploads each file in a separate request, for each trial of a sweep."""
    files = [path for path in Path(model_directory).rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert len(files) < 15
