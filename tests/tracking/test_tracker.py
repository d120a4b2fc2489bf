import pytest

import segcore
from segcore.storage import parse_storage_path
from tests.fixtures.samples import FAST_SETTINGS, assert_tracked_once
from tests.fixtures.services import find_free_port

TRACKED_SETTINGS = FAST_SETTINGS | {"track": True}


@pytest.mark.parametrize("sender", ["sync", "next-run"])
def test_run_is_sent_after_mlflow_outage(data, mlflow_server, monkeypatch, capsys, run_cli, sender):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://someone:hunter2@127.0.0.1:{find_free_port()}")
    assert segcore.train(data=data, steps=25, name=sender, **TRACKED_SETTINGS)["mlflow_run_id"] is None
    stderr = capsys.readouterr().err
    assert "segcore sync" in stderr
    assert "hunter2" not in stderr

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    if sender == "sync":
        exit_code, output = run_cli("sync")
        assert exit_code == 0, output
    else:
        segcore.train(data=data, steps=1, **TRACKED_SETTINGS)

    assert_tracked_once(mlflow_server.url, sender, 25)
    assert list(parse_storage_path("runs/.untracked").walk()) == []
