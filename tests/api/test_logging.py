"""Tests that the ``segcore`` logger controls the library's messages."""

import logging
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest

import segcore
from tests.fixtures.samples import FAST_SETTINGS

PRECONFIGURED_SCRIPT = """
import logging
logger = logging.getLogger("segcore")
logger.addHandler(logging.NullHandler())
logger.setLevel(logging.ERROR)
import segcore
print(len(logger.handlers), logging.getLevelName(logger.level), logger.propagate)
"""


@pytest.fixture
def logger():
    """The ``segcore`` logger, whose level is restored after the test."""
    logger = logging.getLogger("segcore")
    original_level = logger.level
    yield logger
    logger.setLevel(original_level)


def test_messages_go_to_stderr_by_default(capsys):
    segcore.sweep(seed=[0, 1], dry_run=True)
    output = capsys.readouterr()
    assert "2 trials in" in output.err
    assert output.out == ""


def test_default_logger_does_not_propagate(logger):
    assert not logger.propagate


def test_error_level_silences_training(logger, data, capsys):
    logger.setLevel(logging.ERROR)
    segcore.train(data=data, steps=2, **FAST_SETTINGS)
    assert "".join(capsys.readouterr()) == ""


def test_custom_handler_receives_all_training_messages(logger, data, monkeypatch, capsys):
    handler = BufferingHandler(capacity=1000)
    monkeypatch.setattr(logger, "handlers", [handler])

    segcore.train(data=data, steps=2, **FAST_SETTINGS)

    assert any(record.getMessage().startswith("Step 2: val mIoU") for record in handler.buffer)
    assert "".join(capsys.readouterr()) == ""


def test_import_preserves_existing_logger_configuration():
    assert subprocess.check_output([sys.executable, "-c", PRECONFIGURED_SCRIPT], text=True) == "1 ERROR True\n"
