"""Builds the ``RunInfo`` that a job writes to ``run.json``, and the list of images that it trains on."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import segcore
from segcore import models
from segcore.errors import SegcoreError
from segcore.planning.context import PlanningContext
from segcore.planning.initial_weights import InitialWeights
from segcore.planning.model_probe import ModelProbeResult
from segcore.planning.run_setup import RunSetup
from segcore.runs import provenance
from segcore.runs.checkpoint_format import ModelSpec
from segcore.runs.run import RunInfo


def create_run_info(
    context: PlanningContext,
    setup: RunSetup,
    probe: ModelProbeResult,
    init_weights: InitialWeights | None,
    preset: str | None,
) -> RunInfo:
    """Return the record of a new run, with the fields that are set only once. ``update_run_info`` sets the others."""
    manifest = setup.dataset.manifest
    return RunInfo(
        id=uuid.uuid4().hex,
        config={},
        data=str(setup.dataset.path),
        fingerprint=manifest.fingerprint,
        classes=manifest.classes,
        parameters=probe.parameter_count,
        parameters_with_statistics=probe.parameter_and_statistics_count,
        code=get_code_version(),
        preset=preset,
        init_checksum=init_weights.checksum if init_weights else None,
        plan=setup.plan_reasons,
        notes=setup.label_warnings,
        split_faults=context.get_split_faults(setup.config, setup.dataset),
        positive_class=manifest.positive_class,
        teacher=manifest.pseudo_labels.teacher if manifest.pseudo_labels else None,
    )


def update_run_info(
    info: RunInfo, setup: RunSetup, spec: ModelSpec, settings: Mapping[str, Any], group: str | None
) -> RunInfo:
    """Return a new or stored record with the fields that every command sets. ``settings`` are the user's."""
    code_versions = dict.fromkeys([*info.resumed_by, get_code_version()])
    fields: dict[str, Any] = {
        "config": {},  # `Job.info` adds the final config.
        "data": str(setup.dataset.path),
        "model_args": spec.model_args,
        "normalisation": (spec.mean, spec.std),
        "bands": spec.bands,
        "group": group or info.group,
        "resumed_by": [version for version in code_versions if version != info.code],
    }
    if settings.get("minutes"):
        fields["minutes"] = float(settings["minutes"])
    if not setup.stored_info or "data" in settings:
        fields |= provenance.resolve_source_paths(setup.config)
    return info.model_copy(update=fields)


def get_pretrained_checksum(init_weights: InitialWeights | None, encoder_weights: InitialWeights | None) -> str | None:
    """Return the hash of the pretrained encoder that the run starts from, either directly or through ``init``."""
    if encoder_weights:
        return encoder_weights.checksum
    if init_weights and models.has_pretrained_weights(init_weights.spec.model, init_weights.spec.model_args):
        return init_weights.encoder_checksum
    return None


def collect_train_image_ids(context: PlanningContext, setup: RunSetup) -> np.ndarray:
    """Return the IDs of the images that the run and its ``init`` runs train on."""
    train_ids, _ = context.get_train_and_val_ids(setup.dataset)
    if not setup.config.init:
        return train_ids
    parent_ids = None
    with suppress(SegcoreError):  # A run from before release 0.3.0 can resume after its `init` run was deleted.
        parent_ids = context.read_init_weights(setup.config.init).train_image_ids
    return provenance.merge_parent_ids(train_ids, parent_ids)


def count_leaked_val_images(context: PlanningContext, setup: RunSetup, train_image_ids: np.ndarray) -> int | None:
    """Return how many validation images are among ``train_image_ids``, or None if that is unknown."""
    _, val_ids = context.get_train_and_val_ids(setup.dataset)
    duplicate_count = setup.dataset.manifest.count_train_duplicates("val")
    return provenance.count_leaked_images(val_ids, train_image_ids, duplicate_count)


@cache
def get_code_version() -> str:
    """Return the release, followed by the commit if segcore runs from a checkout or from an image built from one."""
    checkout = Path(segcore.__file__).parents[1]
    commit = os.environ.get("SEGCORE_COMMIT", "")
    if (checkout / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return f"{segcore.__version__}+{commit}" if commit else segcore.__version__
