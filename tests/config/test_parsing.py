"""Tests for reading and validating settings."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segcore import UserError
from segcore.config.parsing import build_config, load_config, parse_value


def load_config_from_text(text, encoding="utf-8"):
    Path("run.yaml").write_bytes(text.encode(encoding))
    return load_config("run.yaml", {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_file_is_read_in_common_encodings(encoding):
    text = "---\r\nlr: 1e-3  # fast\r\nname: 007\r\nworkers: 2:8\r\noptimizer:\r\n  name: adam\r\n"
    config = load_config_from_text(text, encoding)
    assert config.lr == 1e-3
    assert config.name == "007"
    assert config.worker_range == (2, 8)
    assert config.optimizer.name == "adam"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize: 4", "Did you mean batch_size"),
        ("weight_decay: 0.1", "Did you mean optimizer.weight_decay"),
        ("optimizer: {nme: adam}", "Did you mean optimizer.name"),
        ("lr: 1\nlr: 2", "lr is set twice"),
        ("lr: -1", "greater than 0"),
        ("lr: 0,001", "valid number"),
        ("steps: 5\nepochs: 2", "not both"),
        ("{workers: 16, model: unet}", "too small for workers"),
        ("name: ../up", "one directory name"),
        ("crop: big", "HEIGHTxWIDTH"),
        ("", "key: value"),
        ("- a\n- b", "key: value"),
        ("a: &x [1]\nb: *x", "aliases"),
        ("model: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_invalid_yaml_file_reports_cause(text, message):
    with pytest.raises(UserError, match=message):
        load_config_from_text(text)


def test_steps_override_preset_epochs():
    config = load_config("dssc-paper", {"steps": 5})
    assert config.steps == 5
    assert config.epochs is None
    assert config.optimizer.name == "adam"


@given(st.floats(1e-9, 10), st.integers(32, 999), st.integers(32, 999))
def test_settings_round_trip_through_command_line_and_flat_dict(lr, height, width):
    config = build_config({"lr": parse_value("lr", repr(lr)), "crop": parse_value("crop", f"{height}x{width}")})
    assert config.lr == lr
    assert config.crop == (height, width)
    assert build_config(config.to_flat_dict()) == config
