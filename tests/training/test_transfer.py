"""Tests of initializing a run from another run's weights."""

import pytest

import segcore
from segcore import UserError
from segcore.inference.loading import read_weights
from segcore.training.trainer import Trainer
from tests.fixtures.samples import write_raw_dataset


class _TrainerStarted(Exception):
    """Aborts a run before its first step. Its argument is the initial network."""


def test_init_copies_classifier_rows_by_class_name(trained, tmp_path, monkeypatch):
    root = write_raw_dataset(tmp_path / "other")
    (root / "classes.csv").write_text("name,value\nnew,3\nclass 2,2\nclass 0,0\nother,1")

    def raise_with_network(self):
        raise _TrainerStarted(self.segmenter.network)

    monkeypatch.setattr(Trainer, "run", raise_with_network)
    with pytest.raises(_TrainerStarted) as exception_info:
        segcore.train(data=root, init=trained["run"], track=False)
    (network,) = exception_info.value.args
    bias = network.head[-1].bias.tolist()
    source_bias = read_weights(trained["run"])[1]["head.6.bias"].tolist()
    assert bias[1] == source_bias[2]
    assert bias[2] == source_bias[0]
    assert bias[3] != source_bias[1]


def test_init_from_other_architecture_is_rejected(train, trained):
    with pytest.raises(UserError, match="do not fit"):
        train(init=trained["run"], model="dssc-unet-small")
