"""Initializes a network from another run's weights, even if the classes differ."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from segcore.errors import UserError
from segcore.models.base import SegmentationModel
from segcore.runs.checkpoint_format import ModelSpec


def load_matching_weights(
    network: SegmentationModel, class_names: Sequence[str], source_spec: ModelSpec, weights: Mapping[str, Tensor]
) -> None:
    """Copy ``weights`` into ``network``. In the classifier, only the rows of classes that both have are copied.

    Args:
        network: The model to initialize.
        class_names: The names of its classes, in order.
        source_spec: The specification that was stored with ``weights``.
        weights: The state dict of the ``init`` run.

    Raises:
        UserError: If the two state dicts differ in their keys, or in a shape other than the class count.
    """
    state_dict = network.state_dict()
    classifier = network.get_classifier()
    classifier_names = {name for name, module in network.named_modules() if module in classifier}
    for key in sorted(state_dict.keys() | weights.keys()):
        if key not in state_dict or key not in weights:
            raise _make_mismatch_error(source_spec, key)
        target = state_dict[key]
        source = weights[key]
        has_row_per_class = target.shape[:1] == (len(class_names),)
        has_row_per_class &= source.shape == (len(source_spec.classes), *target.shape[1:])
        is_classifier = key.rpartition(".")[0] in classifier_names
        if has_row_per_class and (is_classifier or target.shape != source.shape):
            for class_name in set(class_names) & set(source_spec.names):
                target[class_names.index(class_name)] = source[source_spec.names.index(class_name)]
        elif target.shape == source.shape:
            target.copy_(source)
        else:
            raise _make_mismatch_error(source_spec, key)


def _make_mismatch_error(source_spec: ModelSpec, key: str) -> UserError:
    return UserError(f"The weights of init, a {source_spec.model}, do not fit this model. The first mismatch is {key}.")
