"""Tests of the sweep report, on synthetic results that are stored without training."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import segcore
from segcore.labels import ClassInfo
from segcore.runs.run import Checkpoint, ObjectMetrics, Run, RunInfo, RunResult, RunState
from segcore.runs.sweep import Sweep
from segcore.storage import parse_storage_path
from segcore.sweeps.search_space import build_sweep_plan
from segcore.sweeps.tables import build_per_class_table
from tests.fixtures.sweep_plans import build_sweep_info, parse_sweep_plan

PIXELS_PER_CLASS = 1000
MARKUP_NAMES = ["=cmd|<script>alert(1)</script>", r"$\frac{$ 50% & a_b \input{x}"]


def write_trial(run, settings, outcome, class_names):
    """Store a run. ``outcome`` is its number of correct pixels per class, its status, or None if it is unfinished."""
    run.write_record(
        RunInfo(
            id="0",
            config=settings | {"batch_size": 8},
            data="",
            fingerprint="f",
            classes=[ClassInfo(name=name, colour=(0, 0, 0)) for name in class_names],
            parameters=1,
            parameters_with_statistics=1,
            code="",
        )
    )
    if isinstance(outcome, int):
        error_count = PIXELS_PER_CLASS - outcome
        matrix = [[outcome, error_count], [error_count, outcome]]
        run.write_record(
            RunState(
                checkpoints=[Checkpoint(matrix=matrix, step_seconds=1)],
                best=Checkpoint(matrix=[[1, 0], [0, 1]]),  # The report must ignore this perfect score.
                history=[{"step": 1, "val_miou": 0.5}],
            )
        )
        run.write_record(RunResult(status="finished", train_matrix=matrix))
    elif outcome:
        run.write_record(RunResult(status=outcome))


def write_sweep_report(plan, get_outcome, directory="sweep", class_names=("a", "b")):
    """Store a sweep whose trials have the outcome ``get_outcome(settings)``, and return its report."""
    sweep = Sweep(parse_storage_path(directory))
    info = build_sweep_info(plan)
    sweep.write_info(info)
    for trial in info.trials:
        write_trial(sweep.get_run(trial), trial.settings, get_outcome(trial.settings), class_names)
    return segcore.report(sweep.directory)


def get_outcome_with_y_far_ahead(settings):
    return 700 + 100 * (settings["model"] == "y") + settings["seed"]


def get_outcome_with_y_slightly_ahead(settings):
    return 700 + (settings["model"] == "y") + 9 * settings["seed"]


def get_outcome_with_y_often_diverging(settings):
    if settings["model"] == "x":
        return 700 + settings["seed"]
    return "diverged" if settings["seed"] % 2 else 900 + settings["seed"]


@pytest.fixture(scope="module")
def grid_report(tmp_path_factory):
    """The report on two models and two learning rates, of which only the model affects the score."""
    plan = parse_sweep_plan("data=x model=x,y lr=0.1,0.2 seed=0..4")
    return write_sweep_report(plan, get_outcome_with_y_far_ahead, tmp_path_factory.mktemp("grid"))


@pytest.fixture(scope="module")
def three_model_report(tmp_path_factory):
    base_outcomes = {"x": 600, "y": 800, "z": 700}
    return write_sweep_report(
        parse_sweep_plan("data=x model=x,y,z seed=0..4"),
        lambda settings: base_outcomes[settings["model"]] + settings["seed"],
        tmp_path_factory.mktemp("three_models"),
    )


@pytest.fixture(scope="module")
def markup_report_files(tmp_path_factory):
    """The text files, by name, of a report whose models and classes have markup in their names."""
    directory = tmp_path_factory.mktemp("markup")
    plan = build_sweep_plan(None, {"model": MARKUP_NAMES, "seed": [0, 1]})
    write_sweep_report(plan, lambda settings: 700 + settings["seed"], directory, MARKUP_NAMES)
    text_paths = [path for path in (directory / "report").iterdir() if path.suffix not in (".png", ".jpeg")]
    return {path.name: path.read_text("utf-8-sig") for path in text_paths}


def test_tied_groups_share_rank(grid_report):
    assert [group["rank"] for group in grid_report["groups"]] == [3, 3, 1, 1]
    assert grid_report["verdict"].startswith("No significant difference: y lr=0.1 and y lr=0.2 tie")


def test_scores_come_from_final_weights(grid_report):
    assert grid_report["groups"][0]["miou"][0] == 700 / 1300


def test_groups_that_differ_in_one_setting_are_compared_without_pooling(grid_report):
    comparisons = grid_report["comparisons"]
    assert [comparison["differs_in"] for comparison in comparisons] == [["lr"], ["model"], ["model"], ["lr"]]
    assert [comparison["n"] for comparison in comparisons] == [[5, 5]] * 4
    assert [comparison["significant"] for comparison in comparisons] == [False, True, True, False]


def test_p_values_are_adjusted_for_comparison_count(grid_report):
    assert grid_report["comparisons"][1]["holm_p"] == pytest.approx(4 * 2 / 252)


def test_json_file_equals_returned_report(grid_report):
    assert json.loads(Path(grid_report["sweep"], "report/report.json").read_text()) == grid_report


def test_leader_is_compared_with_runner_up(three_model_report):
    assert three_model_report["leader"] == "y"
    assert three_model_report["runner_up"] == "z"
    assert three_model_report["beats_runner_up"] is True
    assert three_model_report["verdict"].startswith("y beats the runner-up, z, by 12.9 points")
    assert three_model_report["verdict"].endswith("y also beats x.")


def test_html_lists_score_of_every_seed(three_model_report):
    page = Path(three_model_report["html"]).read_text()
    for group in three_model_report["groups"]:
        for seed, score in enumerate(group["miou"]):
            assert f"seed {seed}: {100 * score:.1f}" in page


@pytest.mark.parametrize("filename", ["report.html", "report.md"])
def test_report_explains_significance(three_model_report, filename):
    text = Path(three_model_report["sweep"], "report", filename).read_text()
    assert "adjusted for the number of comparisons, is below 0.05" in text


def test_different_code_versions_add_caveat():
    report = write_sweep_report(parse_sweep_plan("data=x seed=0,1"), lambda settings: 700)
    assert report["caveats"] == []

    run = Run(parse_storage_path(report["groups"][0]["runs"][0]))
    run.write_record(run.read_info().model_copy(update={"code": "0.0.1"}))

    assert "different versions" in segcore.report(report["sweep"])["caveats"][0]


def test_tied_settings_count_as_one_difference():
    report = write_sweep_report(parse_sweep_plan("dssc-paper seed=0,1"), lambda settings: 700 + settings["seed"])
    differences = sorted(comparison["differs_in"] for comparison in report["comparisons"])
    assert differences == [["epochs", "lr"], ["epochs", "lr"], ["model"], ["model"]]


def test_too_few_seeds_verdict_states_required_count():
    report = write_sweep_report(parse_sweep_plan("data=x model=x,y seed=0..2"), get_outcome_with_y_far_ahead)

    (comparison,) = report["comparisons"]
    assert not comparison["significant"]
    assert comparison["smallest_possible_p"] == pytest.approx(0.1)
    assert re.match("Too few seeds.*at least 4 seeds per group, and these two groups have 3 and 3", report["verdict"])


@pytest.mark.parametrize(
    ("arguments", "get_outcome", "verdict_pattern"),
    [
        pytest.param("seed=0..7", get_outcome_with_y_slightly_ahead, "^No significant difference", id="overlapping"),
        pytest.param("seed=0..4", lambda settings: 700, "^No significant difference", id="equal"),
        pytest.param("seed=0..9", get_outcome_with_y_often_diverging, "once the diverged", id="diverged"),
        pytest.param("seed=0..4", lambda settings: None, "^No trial has finished", id="unfinished"),
        pytest.param(
            "seed=0..4",
            lambda settings: 700 if settings["model"] == "x" else None,
            "no significance test was run",
            id="one_group_finished",
        ),
        pytest.param(
            "seed=0..4 lr=0.1..0.2 trials=1",
            lambda settings: 700 + settings["seed"] if settings["seed"] else "stopped",
            "A search runs no significance tests",
            id="search",
        ),
    ],
)
def test_inconclusive_results_are_not_significant(arguments, get_outcome, verdict_pattern):
    report = write_sweep_report(parse_sweep_plan(f"data=x model=x,y {arguments}"), get_outcome)
    assert re.search(verdict_pattern, report["verdict"])
    assert not any(comparison["significant"] for comparison in report["comparisons"])


def test_folds_use_paired_test_with_overlap_correction():
    gains_by_fold = [20, 24, 18, 22, 21]

    def get_outcome(settings):
        """The folds differ far more than the models, so only a paired test detects the gain."""
        gain = gains_by_fold[settings["fold"]] if settings["model"] == "y" else 0
        return 600 + 60 * settings["fold"] + gain + settings["seed"]

    report = write_sweep_report(parse_sweep_plan("data=x model=x,y folds=5 seed=0,1"), get_outcome)

    (comparison,) = report["comparisons"]
    fold_means = [np.reshape(group["miou"], (2, 5)).mean(axis=0) for group in report["groups"]]
    corrected_statistic = abs(stats.ttest_rel(*fold_means).statistic) / np.sqrt(1 + 5 / 4)
    assert comparison["p"] == pytest.approx(2 * stats.t.sf(corrected_statistic, 4))
    assert comparison["n"] == [5, 5]
    assert comparison["winner"] == "y"


def test_html_escapes_names(markup_report_files):
    assert "<script" not in markup_report_files["report.html"]
    assert "&lt;script&gt;" in markup_report_files["report.html"]


def test_html_is_self_contained(markup_report_files):
    assert not re.search(r'src="(?!data:)|href="[^"]*[:/]', markup_report_files["report.html"])


def test_markdown_escapes_names(markup_report_files):
    assert not re.search(r"(?<!\\)<script", markup_report_files["report.md"])


def test_latex_escapes_names(markup_report_files):
    assert r"\input" not in markup_report_files["report.tex"]
    assert r"50\% \& a\_b" in markup_report_files["report.tex"]


def test_csv_escapes_formulas(markup_report_files):
    rows = list(csv.reader(io.StringIO(markup_report_files["trials.csv"])))
    assert rows[1][0] == "'" + MARKUP_NAMES[0]


def test_html_links_to_existing_files(three_model_report):
    page = Path(three_model_report["html"])
    links = re.findall(r'href="([^"]+)"', page.read_text())
    assert "trials.csv" in links
    assert all(page.with_name(link).is_file() for link in links)


def test_inconclusive_verdict_states_margin_and_bounded_interval():
    scores = {("x", 0): 100, ("x", 1): 900, ("y", 0): 200, ("y", 1): 950}
    plan = parse_sweep_plan("data=x model=x,y seed=0,1")
    report = write_sweep_report(plan, lambda settings: scores[settings["model"], settings["seed"]])
    assert "ahead by 7.3 points" in report["verdict"]
    assert report["comparisons"][0]["ci"] == [-1, 1]


@pytest.mark.parametrize(("ious", "expected_rows"), [([0, 0, 0.5, 0.9], {0, 1}), ([0.5] * 4, set())])
def test_tied_weakest_classes_are_highlighted(ious, expected_rows):
    group = {"name": "x", "rank": 1, "seeds": [0], "per_class_iou": dict(zip("abcd", ious, strict=True))}
    assert {row for row, _ in build_per_class_table({"groups": [group]}).marked} == expected_rows


def test_lower_false_alarm_rate_wins():
    report = write_sweep_report(parse_sweep_plan("data=x model=x,y seed=0..3"), lambda settings: 700)
    for group, base_rate in zip(report["groups"], (0.1, 0.5), strict=True):
        for seed, run in enumerate(group["runs"]):
            rate = base_rate + seed / 100
            metrics = ObjectMetrics(object_f1=None, detection_rate=rate, false_alarm_rate=rate)
            Run(parse_storage_path(run)).write_record(metrics)

    comparisons = segcore.report(report["sweep"])["other_comparisons"]

    winners = {comparison["metric"]: comparison["winner"] for comparison in comparisons if comparison["winner"]}
    assert winners == {"detection_rate": "y", "false_alarm_rate": "x"}
