"""Combines the networks of several runs into one module."""

from collections.abc import Sequence

from torch import Tensor, nn

from segcore.models.base import CachedEncoderModel
from segcore.runs.checkpoint_format import hash_tensors

MIN_PROBABILITY = 1e-30  # This keeps the logarithm finite.


class Ensemble(nn.Module):
    """Averages the class probabilities of ``networks``, and returns their logarithm as logits.

    If the networks have identical frozen encoders, they share one, which runs once per batch.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        encoders = [network.encoder for network in networks if isinstance(network, CachedEncoderModel)]
        encoder_hashes = {hash_tensors(encoder.state_dict()) for encoder in encoders}
        self._has_shared_encoder = len(encoder_hashes) == 1
        if self._has_shared_encoder:
            for network in networks:
                network.encoder = encoders[0]

    def forward(self, images: Tensor) -> Tensor:
        shared_features = {}
        if self._has_shared_encoder:
            shared_features["maps"] = self.networks[0].encode(images)  # type: ignore[operator]
        probability_sum = sum(network(images, **shared_features).float().softmax(dim=1) for network in self.networks)
        mean_probabilities = probability_sum / len(self.networks)
        return mean_probabilities.clamp(min=MIN_PROBABILITY).log()  # type: ignore[union-attr]
