"""Tests of the connection heat map of dense models."""

import numpy as np
import pytest

import segcore
from segcore import UserError, models
from segcore.inference.heatmap import compute_connection_weights, render_heatmap


@pytest.mark.parametrize(
    ("model_name", "source", "channels"),
    [("sensenet-78", "skip: layer 4", slice(-12, None)), ("fc-densenet-56", "skip: input", slice(48, 96))],
)
def test_connection_weights_identify_source_of_channels(model_name, source, channels):
    network = models.create(model_name, 3)
    kernel = network.decoder[-1][0].steps[0][2].weight.data.zero_()
    kernel[:, channels] = -2

    table = compute_connection_weights(network)[-1]
    first_layer_weights = dict(zip(table.sources, table.weights[:, 0], strict=True))
    assert {name: weight for name, weight in first_layer_weights.items() if weight > 0} == {source: 2}
    assert np.isnan(table.weights[-1, 0])
    assert not np.isnan(table.weights[:, -1]).any()


def test_heatmap_rejects_other_models(trained):
    with pytest.raises(UserError, match="SenseNet and FC-DenseNet"):
        render_heatmap(segcore.load(trained["run"]))
