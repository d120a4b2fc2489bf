"""Tests of how results are displayed in a notebook."""

import json
import pickle

import segcore


def test_train_result_displays_two_figures(trained):
    assert trained._repr_html_().count("<img") == 2


def test_evaluate_result_displays_two_figures(trained):
    assert segcore.evaluate(trained["run"])._repr_html_().count("<img") == 2


def test_result_serializes_like_plain_dictionary(trained):
    assert pickle.loads(pickle.dumps(trained)) == trained
    assert json.loads(json.dumps(trained)) == trained
