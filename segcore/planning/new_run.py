"""Configures a new run from the user's settings, its ``init`` run, the automatic plan and the computed defaults."""

from collections.abc import Mapping
from typing import Any

from segcore.config.parsing import build_config, merge_settings
from segcore.config.schema import AUTO_CONFIGURED_MODELS
from segcore.config.user_code import is_import_path, remove_module_prefix
from segcore.errors import UserError
from segcore.planning.auto_config import build_auto_config
from segcore.planning.context import PlanningContext
from segcore.planning.defaults import fill_defaults, get_inherited_settings
from segcore.planning.label_safety import check_label_safety
from segcore.planning.mobile_config import build_mobile_config
from segcore.planning.run_setup import RunSetup
from segcore.runs.directory import generate_unique_name
from segcore.runs.run import Run
from segcore.storage import StoragePath, parse_storage_path


def configure_new_run(context: PlanningContext, settings: Mapping[str, Any], directory: StoragePath | None) -> RunSetup:
    """Resolve the flat ``settings`` of a run in ``directory``, or in a uniquely named directory if that is None."""
    config = build_config(add_inherited_settings(context, settings))
    if config.folds and config.fold is None:
        raise UserError(
            f"For cross-validation, use `segcore sweep folds={config.folds}`. To train one fold, add fold=0."
        )
    dataset = context.resolve_dataset(config)
    dataset.manifest.get_split("val")  # This raises an error if there is no validation split.

    plan_reasons: list[str] = []
    if config.features and config.model not in ("auto", "dino-unet"):
        raise UserError(f"features={config.features} applies only to dino-unet, but model={config.model}.")
    if config.model == "mobile-unet":
        statistics = context.get_dataset_statistics(config)
        config, plan_reasons = build_mobile_config(config, statistics, context.get_hardware(config))
    elif config.model in AUTO_CONFIGURED_MODELS:
        statistics = context.get_dataset_statistics(config)
        config, plan_reasons = build_auto_config(config, statistics, context.get_hardware(config))
        dataset = context.resolve_dataset(config)  # The plan may have set `train_images`.
    config, label_warnings = check_label_safety(config, context.get_dataset_statistics(config))

    init_class_names = context.read_init_weights(config.init).spec.names if config.init else []
    is_fine_tuning = set(dataset.manifest.names) <= set(init_class_names)
    if directory is None:
        model_name = remove_module_prefix(config.model).partition("(")[0]
        directory = parse_storage_path(config.storage) / generate_unique_name(model_name)
    config = config.model_copy(update={"name": directory.name})
    config = fill_defaults(config, dataset.manifest, is_fine_tuning)
    return RunSetup(Run(directory), config, dataset, plan_reasons=plan_reasons, label_warnings=label_warnings)


def add_inherited_settings(context: PlanningContext, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat ``settings`` of a new run, together with those that it inherits from its ``init`` run."""
    init = settings.get("init")
    if not init:
        return dict(settings)
    init_spec = context.read_init_weights(str(init)).spec
    model = None if settings.get("model") == "auto" else settings.get("model")
    if model is None and is_import_path(init_spec.model):
        raise UserError(f"init={init} was trained with a custom model. Name it again with model=.")
    inherited_settings = get_inherited_settings(init_spec.config, model)
    return merge_settings(inherited_settings, settings) | {"model": model or init_spec.model}
