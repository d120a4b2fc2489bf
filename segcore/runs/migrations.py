"""Converts the records of earlier releases to the current format. This happens on reading; the files are unchanged."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from segcore.config.fields import SettingCategory
from segcore.config.parsing import build_config
from segcore.config.schema import Config
from segcore.config.user_code import is_import_path, is_same_code_name, remove_module_prefix
from segcore.runs.checkpoint_header import parse_checkpoint_header
from segcore.storage import StoragePath

RunRecordReader = Callable[[str], dict[str, Any] | None]

MAX_CHECKPOINT_HEADER_BYTES = 1 << 20

# These settings affect the scores and are missing from format 1. Each value describes the runs made without it.
IMPLICIT_SETTINGS: dict[str, Any] = {
    "optimizer.beta2": 0.999,
    "optimizer.adam_factor": 2,
    "optimizer.band": 128,
    "schedule.restarts": [],
    "schedule.restart_rate": 0.5,
    "loss.least_share": 1e-3,
    "augment.small_crop_side": 2 / 3,
    "augment.paste_share": 0.0,
    "augment.rare_below": 1 / 3,
    "sync_batchnorm": True,
    "settle_statistics": False,
    "settle_batches": 32,
    "minutes": None,
    "shrink": 1,
    "folds": None,
    "fold": None,
    "stratify_folds": False,
    "train_images": None,
    "encoder_lr": None,
    "features": None,
    "loss.keep_areas": 0.0,
    "loss.focal": 0.0,
    "loss.tversky": 0.0,
    "loss.tversky_misses": 0.7,
    "loss.function": None,
    "augment.unscaled_share": 0.0,
    "augment.flip_vertical": False,
    "augment.turn": False,
    "augment.rotate": 0.0,
    "augment.contrast": 0.0,
    "augment.colour": 0.0,
    "augment.blur": 0.0,
    "augment.noise": 0.0,
    "augment.function": None,
    "augment.object_crop_share": 0.0,
    "loss.false_positive_area": 0.0,
}


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored flat ``settings`` with every current setting, and without ``revision``, which format 3 removed."""
    migrated = {key: value for key, value in settings.items() if key != "revision"}
    return migrated | {key: value for key, value in IMPLICIT_SETTINGS.items() if key not in migrated}


def migrate_config_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of ``run.json``, or a checkpoint's header, with a migrated ``config``."""
    return {**record, "config": migrate_settings(record["config"])}


def migrate_run_record(record: Mapping[str, Any], directory: StoragePath) -> dict[str, Any]:
    """Return the migrated content of the ``run.json`` in ``directory``. A current record needs no further reads."""
    migrated = migrate_config_record(record)
    if record["format"] == 1 and not migrated.get("normalisation"):
        migrated["normalisation"] = _read_checkpoint_normalization(directory)
    return migrated


def _read_checkpoint_normalization(directory: StoragePath) -> tuple[list[float], list[float]] | None:
    """Return the input mean and standard deviation, which releases before 0.3.0 stored only in checkpoints."""
    state_path = directory / "state.json"
    if not state_path.is_file():
        return None
    for checkpoint in state_path.read_json()["checkpoints"]:
        with suppress(FileNotFoundError, KeyError, ValueError):  # Resuming reports a corrupt checkpoint.
            content = (directory / checkpoint["file"]).read(0, MAX_CHECKPOINT_HEADER_BYTES)
            header = parse_checkpoint_header(content)
            return header["mean"], header["std"]
    return None


def matches_stored_code_name(stored_name: str | None, name: str | None) -> bool:
    """Extend ``is_same_code_name`` to the names that release 0.2.0 stored for callables.

    That release named every ``functools.partial`` "partial", and added no hash to the name of a closure or an object.
    Such names cannot be converted on reading, because the missing parts are known only once the code is passed again.
    """
    if not (is_import_path(stored_name) and is_import_path(name)):
        return False
    name_without_hash = re.sub(r"\(#\w+\)$", "", name)
    return (
        is_same_code_name(stored_name, name)
        or is_same_code_name(stored_name, name_without_hash)
        or remove_module_prefix(stored_name) == "partial"
    )


def migrate_sweep_record(record: dict[str, Any], read_run_record: RunRecordReader) -> dict[str, Any]:
    """Migrate the content of ``sweep.json`` in place, and return it.

    Args:
        record: The parsed file.
        read_run_record: Maps a trial's name to its migrated ``run.json``, or to None if it has no run.
    """
    trials = record["trials"]
    if record["format"] < 3:
        unversioned_trials = [trial for trial in trials if "revision" not in trial["settings"]]
        _add_run_settings(unversioned_trials, read_run_record)
        _separate_revisions(trials)
    for trial in trials:
        trial["settings"] = migrate_settings(trial["settings"])
    return record


def _add_run_settings(trials: list[dict[str, Any]], read_run_record: RunRecordReader) -> None:
    """Copy into each trial of release 0.2.0 the settings and the data fingerprint that only its run recorded."""
    run_records = {trial["name"]: read_run_record(trial["name"]) for trial in trials}
    fallback_record = next(filter(None, run_records.values()), None)
    sources_by_fingerprint: dict[str, dict[str, str | None]] = {}
    fingerprints_by_source: dict[tuple, str] = {}
    for trial in trials:
        run_record = run_records[trial["name"]]
        record = run_record or fallback_record
        config = build_config(record["config"]) if record else Config()
        run_settings = config.to_flat_dict(SettingCategory.SOURCE, SettingCategory.AFFECTS_SCORES)
        trial["settings"] = run_settings | trial["settings"]
        if not run_record:
            continue
        trial["settings"] |= {key: value for key, value in run_record["config"].items() if key.startswith("model")}
        fingerprint = run_record["fingerprint"]
        trial["contents"] = {"data": fingerprint}
        # Trials whose data had the same path but different content must not be pooled.
        first_fingerprint = fingerprints_by_source.setdefault((config.data, config.classes, config.resize), fingerprint)
        data_name = config.data if first_fingerprint == fingerprint else f"{config.data} ({fingerprint})"
        source_settings = {"data": data_name, "classes": config.classes}
        trial["settings"] |= sources_by_fingerprint.setdefault(fingerprint, source_settings)


def _separate_revisions(trials: list[dict[str, Any]]) -> None:
    """Keep trials of different revisions in different groups, by marking the data of all but the latest revision."""
    revisions = [trial["settings"].get("revision", 1) for trial in trials]
    for trial, revision in zip(trials, revisions, strict=True):
        if revision < max(revisions):
            trial["settings"]["data"] += f" (revision {revision})"
