"""Checks, for any model, whether flipping or downscaling would corrupt the labels."""

from segcore.config.schema import Config
from segcore.planning.dataset_statistics import DatasetStatistics


def check_label_safety(config: Config, statistics: DatasetStatistics) -> tuple[Config, list[str]]:
    """Disable a default horizontal flip that would change labels, and warn about explicit settings that change them.

    Returns:
        The updated config, and one message for each such setting.
    """
    messages = []
    asymmetry = statistics.horizontal_asymmetry
    if asymmetry and config.augment.flip:
        if "flip" in config.augment.model_fields_set:
            messages.append(f"augment.flip=true mirrors images without swapping their labels, although {asymmetry}.")
        else:
            augment = config.augment.model_copy(update={"flip": False})
            config = config.model_copy(update={"augment": augment})
            messages.append(f"augment.flip=false: {asymmetry}")
    if config.shrink > 1 and statistics.thinnest_object:
        class_name, width = statistics.thinnest_object
        if width < config.shrink:
            messages.append(
                f"shrink={config.shrink} can erase objects: an object of {class_name} is {width:.1f} pixels wide."
            )
    return config, messages
