"""Turns the user's settings into a ``Job``, so that every user error is raised before any worker starts."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from segcore.config.schema import Config
from segcore.config.user_code import CustomCode
from segcore.planning import run_record
from segcore.planning.context import PlanningContext
from segcore.planning.hardware import Hardware, detect_local_hardware
from segcore.planning.initial_weights import needs_initial_weights
from segcore.planning.model_probe import ModelProber
from segcore.planning.model_spec import build_model_spec, resolve_normalization
from segcore.planning.new_run import add_inherited_settings, configure_new_run
from segcore.planning.resume import configure_resumed_run
from segcore.runs.run import Run
from segcore.storage import StoragePath
from segcore.training.job import Job


class Planner:
    """Plans jobs. The trials of a sweep share one planner, which loads each dataset, ``init`` run and model once.

    Args:
        code: The callables that the user passed, by the names that replace them in the settings.
        hardware: Returns the hardware that a config would run on. It is called only for the automatic plan.
    """

    def __init__(
        self, code: CustomCode | None = None, hardware: Callable[[Config], Hardware] = detect_local_hardware
    ) -> None:
        self._context = PlanningContext(code or {}, hardware)
        self._model_prober = ModelProber(self._context)
        # A sweep uses these to identify its trials before it plans them.
        self.add_inherited_settings = partial(add_inherited_settings, self._context)
        self.resolve_dataset = self._context.resolve_dataset
        self.read_init_weights = self._context.read_init_weights
        self.load_custom_code = self._context.load_custom_code

    def plan_job(
        self,
        settings: Mapping[str, Any],
        directory: StoragePath | None,
        preset: str | None = None,
        group: str | None = None,
    ) -> Job:
        """Return the job that starts or resumes a run. Nothing is written to the run's directory.

        Args:
            settings: The flat settings that the user passed.
            directory: The run's directory. If it is None, a new run gets a unique name in ``storage``.
            preset: The name of the preset that ``settings`` include.
            group: The name of the run's group, if it is a trial of a sweep.

        Raises:
            UserError: If the settings, the dataset or the model are invalid, or if they conflict with the stored run.
        """
        context = self._context
        if directory and Run(directory).exists():
            setup = configure_resumed_run(context, settings, Run(directory))
        else:
            setup = configure_new_run(context, settings, directory)
        config = setup.config

        # A run without stored weights starts from `init` if that is set, and otherwise from any pretrained encoder.
        needs_weights = needs_initial_weights(setup.run)
        init_weights = context.read_init_weights(config.init) if needs_weights and config.init else None
        init_spec = init_weights.spec if init_weights else None
        should_download = needs_weights and not config.init
        spec = build_model_spec(setup, init_spec)
        probe = self._model_prober.probe(spec, config, init_weights, download=should_download)
        spec = resolve_normalization(spec, setup, init_spec, probe)
        encoder_weights = probe.pretrained_weights if should_download else None

        info = setup.stored_info or run_record.create_run_info(context, setup, probe, init_weights, preset)
        info = run_record.update_run_info(info, setup, spec, settings, group)
        if pretrained_checksum := run_record.get_pretrained_checksum(init_weights, encoder_weights):
            info.pretrained_checksum = pretrained_checksum
        train_image_ids = None
        if not setup.stored_info or setup.run.read_trained_image_ids() is None:
            train_image_ids = run_record.collect_train_image_ids(context, setup)
            info.val_trained_on = run_record.count_leaked_val_images(context, setup, train_image_ids)

        initial_weights = init_weights or encoder_weights
        return Job(
            config=config,
            run=setup.run,
            data_path=setup.dataset.path,
            manifest=setup.dataset.manifest.with_pseudo_labels().with_scaler(spec.scaler),
            base_spec=spec,
            base_info=info,
            custom_code=context.load_custom_code(config),
            stored_info=setup.stored_info,
            initial_weights=initial_weights.serialized if initial_weights else None,
            train_image_ids=train_image_ids,
        )
