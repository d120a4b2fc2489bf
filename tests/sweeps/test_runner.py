"""End-to-end tests of sweeps on a local Ray instance."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy import stats

import segcore
from tests.fixtures.samples import (
    FAST_CLI_ARGS,
    assert_tracked_once,
    find_mlflow_runs,
    has_same_weights,
    run_cli_json,
    run_cli_process,
)
from tests.fixtures.services import BIN_DIRECTORY, ManagedProcess, wait_until

pytestmark = pytest.mark.slow

STEP_COUNT = 60


def read_result_mtimes(sweep_directory):
    return {path: path.stat().st_mtime_ns for path in sweep_directory.glob("*/result.json")}


@pytest.fixture(scope="module")
def resumed_sweep(data, tmp_path_factory):
    """A sweep that is killed after three trials, and then resumed with a third seed. Its last group diverges."""
    root = tmp_path_factory.mktemp("resumed_sweep")
    directory = root / "runs/study"
    arguments = ["sweep", f"data={data}", *FAST_CLI_ARGS, f"steps={STEP_COUNT}", "name=study"]
    arguments += ["optimizer=sgd", "lr=0.05,0.001,1e30"]
    with ManagedProcess([BIN_DIRECTORY / "segcore", *arguments, "seed=0,1"], root / "first.log", cwd=root):
        wait_until(lambda: len(list(directory.glob("*/result.json"))) >= 3)
    mtimes_after_kill = read_result_mtimes(directory)
    interim_report = segcore.report(directory)
    dry_run = run_cli_json(*arguments, "seed=0..2", "--dry-run", cwd=root)
    report = run_cli_json(*arguments, "seed=0..2", cwd=root)
    return SimpleNamespace(
        directory=directory,
        mlflow_uri=f"sqlite:///{root}/runs/mlflow.db",
        mtimes_after_kill=mtimes_after_kill,
        interim_report=interim_report,
        dry_run=dry_run,
        report=report,
    )


def test_killed_sweep_has_interim_report(resumed_sweep):
    assert "interim report" in resumed_sweep.interim_report["caveats"][-1]


def test_dry_run_lists_remaining_trials(resumed_sweep):
    statuses = [trial["status"] for trial in resumed_sweep.dry_run["trials"]]
    assert statuses.count("to run") == 9 - len(resumed_sweep.mtimes_after_kill)


def test_resumed_sweep_does_not_rerun_ended_trials(resumed_sweep):
    assert resumed_sweep.mtimes_after_kill.items() <= read_result_mtimes(resumed_sweep.directory).items()


def test_resumed_sweep_runs_all_seeds(resumed_sweep):
    high_lr, low_lr, diverging = resumed_sweep.report["groups"]
    assert high_lr["seeds"] == [0, 1, 2]
    assert len(high_lr["train_miou"]) == 3
    assert low_lr["seeds"] == [0, 1, 2]
    assert diverging["seeds"] == []
    assert diverging["diverged"] == [0, 1, 2]


def test_report_compares_finished_groups(resumed_sweep):
    high_lr, low_lr, _ = resumed_sweep.report["groups"]
    (comparison,) = resumed_sweep.report["comparisons"]
    assert comparison["mann_whitney_p"] == stats.mannwhitneyu(high_lr["miou"], low_lr["miou"]).pvalue
    assert "Too few seeds" in resumed_sweep.report["verdict"]


def test_mlflow_parent_run_has_report(resumed_sweep):
    client, (parent,) = find_mlflow_runs(resumed_sweep.mlflow_uri, "study")
    run_id = parent.info.run_id
    description = parent.data.tags["mlflow.note.content"]
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["final_miou"] == resumed_sweep.report["groups"][0]["statistics"]["miou"]["mean"]
    assert "report/report.html" in [artifact.path for artifact in client.list_artifacts(run_id, "report")]
    assert "Too few seeds" in description
    assert f"{run_id}/artifacts/report/report.html)" in description


def test_mlflow_has_one_child_run_per_trial(resumed_sweep):
    client, (parent,) = find_mlflow_runs(resumed_sweep.mlflow_uri, "study")
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert sorted(child.info.status for child in children) == ["FAILED"] * 3 + ["FINISHED"] * 6
    for group in resumed_sweep.report["groups"]:
        for run in group["runs"]:
            assert_tracked_once(resumed_sweep.mlflow_uri, Path(run).name, STEP_COUNT)


@pytest.fixture(scope="module")
def search(data, tmp_path_factory):
    """A completed random search over the learning rate."""
    root = tmp_path_factory.mktemp("search")
    arguments = ["sweep", f"data={data}", *FAST_CLI_ARGS, f"steps={STEP_COUNT}", "name=search"]
    arguments += ["lr=1e-6..1e-1", "trials=8", "track=false"]
    process = run_cli_process(*arguments, "--json", cwd=root)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(root=root, arguments=arguments, stderr=process.stderr, report=json.loads(process.stdout))


def test_search_prints_no_ray_logs(search):
    assert not re.search(r"Trial _run_trial|\bINFO\b|Warning|pid=", search.stderr), search.stderr


def test_search_stops_some_trials_and_finishes_the_others(search):
    groups = search.report["groups"]
    assert any(group["stopped"] for group in groups)
    assert any(group["seeds"] for group in groups)
    assert not any(group["unfinished"] for group in groups)
    assert not any(group["failed"] for group in groups)


def test_search_runs_no_significance_tests(search):
    assert search.report["comparisons"] == []


def test_repeated_search_has_same_results(search):
    assert run_cli_json(*search.arguments, cwd=search.root)["groups"] == search.report["groups"]


def test_multi_worker_trials_do_not_deadlock_full_cluster(data):
    arguments = [f"data={data}", *FAST_CLI_ARGS, "steps=12", "workers=2", "track=false"]
    (group,) = run_cli_json("sweep", *arguments, "seed=0..2")["groups"]
    assert group["seeds"] == [0, 1, 2]
    assert has_same_weights(group["runs"][1], run_cli_json("train", *arguments, "seed=1")["run"])
