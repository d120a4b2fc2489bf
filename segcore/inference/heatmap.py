"""Plots how strongly each decoder layer of a dense model weights its inputs, as in Figure 3 of the SenseNet paper."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from segcore.errors import UserError
from segcore.inference.trained_model import TrainedModel
from segcore.models.dense_unet import DenseUNet
from segcore.render.charts import encode_figure_png

PANEL_WIDTH_INCHES = 3.3
ROW_HEIGHT_INCHES = 0.28
MARGIN_HEIGHT_INCHES = 1.6


class ConnectionWeights(NamedTuple):
    """The mean absolute weight that each layer of one decoder block gives to each source of input channels."""

    sources: list[str]
    weights: np.ndarray  # The shape is [sources, layers]. An entry is NaN if the source comes after the layer.


def compute_connection_weights(network: DenseUNet) -> list[ConnectionWeights]:
    """Return one table for each decoder block, from the lowest resolution to the highest."""
    return [
        _compute_block_weights(network, transition_up, block)
        for transition_up, block in zip(network.up, network.decoder, strict=True)
    ]


def _compute_block_weights(network: DenseUNet, transition_up: Any, block: Any) -> ConnectionWeights:
    # Each layer's first convolution is reduced to one mean absolute weight per input channel.
    layer_weights = [layer.steps[0][2].weight.detach().abs().mean(dim=(0, 2, 3)).numpy() for layer in block]
    layer_count = len(block)

    # The sources are listed in the order in which their channels are concatenated.
    upsampled_channels = transition_up[-1].out_channels
    channel_counts = {"transition up": upsampled_channels}
    skip_layers = [layer_count]  # The encoder block has as many layers as this block.
    if network.skip == "full":
        channel_counts["skip: input"] = len(layer_weights[0]) - upsampled_channels - layer_count * network.growth
        skip_layers = list(range(1, layer_count + 1))
    channel_counts |= {f"skip: layer {number}": network.growth for number in skip_layers}
    channel_counts |= {f"layer {number}": network.growth for number in range(1, layer_count)}

    rows = []
    start = 0
    for channel_count in channel_counts.values():
        end = start + channel_count
        rows.append([weights[start:end].mean() if end <= len(weights) else np.nan for weights in layer_weights])
        start = end
    return ConnectionWeights(list(channel_counts), np.array(rows))


def render_heatmap(model: TrainedModel) -> bytes:
    """Return a PNG with one panel for each decoder block. Raise ``UserError`` if ``model`` is not a dense model."""
    network = model.segmenter.network
    if not isinstance(network, DenseUNet):
        raise UserError(f"heatmap supports only SenseNet and FC-DenseNet, but this run has model={model.spec.model}.")
    tables = compute_connection_weights(network)
    row_count = max(len(table.sources) for table in tables)
    figure_size = (PANEL_WIDTH_INCHES * len(tables), MARGIN_HEIGHT_INCHES + ROW_HEIGHT_INCHES * row_count)
    figure = Figure(figure_size, layout="constrained")
    panels = figure.subplots(1, len(tables), squeeze=False)[0]
    for block_number, (axes, table) in enumerate(zip(panels, tables, strict=True), 1):
        figure.colorbar(axes.imshow(table.weights, cmap="YlOrRd", aspect="auto"), ax=axes)
        layer_indices = range(table.weights.shape[1])
        axes.set_xticks(layer_indices, [str(index + 1) for index in layer_indices], size=8)
        axes.set_yticks(range(len(table.sources)), table.sources, size=8)
        axes.set(xlabel="target layer", title=f"decoder block {block_number}")
    figure.suptitle(f"{model.spec.model}, {network.skip} skip: mean absolute weight from each source")
    return encode_figure_png(figure)
