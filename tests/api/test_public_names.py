"""Tests of the names that ``segcore`` exports, and of the types of their results."""

import ast
import inspect
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import segcore

FUNCTION_NAMES = [name for name in segcore.__all__ if name.islower() and name != "models"]


def assert_matches_type(result, result_type):
    """Assert that ``result`` has exactly the keys and value types of a ``TypedDict``, at every level."""
    TypeAdapter(result_type).validate_python(dict(result), strict=True, extra="forbid")


@pytest.mark.parametrize("name", segcore.__all__)
def test_public_name_is_listed_and_importable(name):
    assert name in dir(segcore)
    assert getattr(segcore, name)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'trian'"):
        _ = segcore.trian


def test_type_checkers_see_every_public_name():
    tree = ast.parse(Path(segcore.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert set(segcore.__all__) <= {alias.name for node in imports for alias in node.names}


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_public_function_has_complete_docstring(name):
    docstring = inspect.getdoc(getattr(segcore, name))
    assert [section for section in ("Args:", "Returns:", "Raises:", "Example:") if section not in docstring] == []


def test_train_result_matches_its_type(trained):
    assert_matches_type(trained, segcore.TrainResult)


def test_dataset_summary_matches_its_type(data):
    assert_matches_type(segcore.inspect(data), segcore.DatasetSummary)


def test_run_listing_matches_its_type(trained):
    assert_matches_type(segcore.list_runs(Path(trained["run"]).parent), segcore.RunListing)


def test_dry_run_result_matches_its_type():
    assert_matches_type(segcore.sweep(seed=[0, 1], dry_run=True), segcore.DryRunResult)


def test_evaluate_result_matches_its_type(trained):
    assert_matches_type(segcore.evaluate(trained["run"]), segcore.EvaluateResult)


def test_compare_result_matches_its_type(trained):
    assert_matches_type(segcore.compare([trained["run"], trained["run"]]), segcore.CompareResult)


def test_predict_result_matches_its_type(trained, raw):
    assert_matches_type(segcore.predict(trained["run"], raw / "val/images", "out"), segcore.PredictResult)
