"""Tests for the rules of the automatic plan, on synthetic dataset statistics and hardware."""

from dataclasses import replace

import pytest

from segcore.config.parsing import build_config
from segcore.models.dino_unet import DEFAULT_ENCODER
from segcore.planning.auto_config import build_auto_config
from segcore.planning.dataset_statistics import DatasetStatistics
from segcore.planning.hardware import LARGE_ENCODER, Hardware
from segcore.planning.rare_objects import RareObjects

STREET_SCENES = DatasetStatistics(
    train_image_count=400,
    min_image_count=20,
    band_count=3,
    is_resized=False,
    typical_size=(360, 480),
    min_side=360,
    train_pixels=64_000_000,
    val_pixels=17_000_000,
    class_fractions={"sky": 0.9, "car": 0.1},
    class_widths={"sky": 60, "car": 20},
    thinnest_object=("car", 10),
    vertical_asymmetry="sky is always at the top",
    horizontal_asymmetry=None,
    cache_bytes=1e10,
)
LARGE_IMAGES = {"typical_size": (3000, 4000), "min_side": 3000}
DEFECTIVE_PARTS = replace(
    STREET_SCENES, rare_objects=RareObjects(image_count=40, total_image_count=400, pixel_fraction=3e-5)
)
CPU = Hardware(has_gpu=False, has_bf16=True, encoding_rate=1e6)
GPU = Hardware(has_gpu=True, encoding_rate=4e7, gpu_bytes=16e9, get_large_encoder_license=lambda: "apache-2.0")


def plan_settings(statistics=STREET_SCENES, hardware=CPU, **settings):
    config, _ = build_auto_config(build_config(settings), statistics, hardware)
    return config.to_flat_dict()


@pytest.mark.parametrize(
    ("statistics_changes", "expected"),
    [
        ({}, {"model": "dino-unet", "features": "frames", "augment.flip_vertical": False, "shrink": 1}),
        ({"vertical_asymmetry": None}, {"augment.flip_vertical": True, "augment.turn": True}),
        ({"horizontal_asymmetry": "car is always left of sky"}, {"augment.flip": False, "augment.turn": False}),
        ({"class_widths": {"sky": 60, "car": 3}}, {"model_args.fine": True}),
        (LARGE_IMAGES | {"class_widths": {"sky": 900, "car": 50}}, {"shrink": 4}),
        (LARGE_IMAGES | {"class_widths": {"sky": 900, "car": 5}}, {"shrink": 1}),
        ({"typical_size": (64, 64), "min_side": 64, "train_pixels": 10**6, "val_pixels": 10**5}, {"crop": "64x64"}),
        ({"cache_bytes": 1e8}, {"features": "crops"}),
        ({"train_image_count": 10**5, "train_pixels": 10**11, "cache_bytes": 1e15}, {"features": "crops"}),
    ],
)
def test_plan_depends_on_dataset_statistics(statistics_changes, expected):
    assert expected.items() <= plan_settings(replace(STREET_SCENES, **statistics_changes)).items()


def test_zoom_increases_with_minutes():
    assert plan_settings(minutes=1)["model_args.zoom"] < plan_settings(minutes=10)["model_args.zoom"]


def test_short_budget_goes_to_steps_instead_of_upscaling():
    statistics = replace(STREET_SCENES, train_pixels=3_000_000)
    assert plan_settings(statistics, minutes=1.5)["model_args.zoom"] == 1
    assert plan_settings(statistics, minutes=5)["model_args.zoom"] > 1


@pytest.mark.parametrize(("minutes", "expected"), [(5, 32), (6, 48), (25, 48), (26, 64)])
def test_decoder_width_increases_with_minutes(minutes, expected):
    assert plan_settings(minutes=minutes)["model_args.width"] == expected


def test_plan_keeps_explicit_settings():
    settings = {"batch_size": 8, "crop": "96x96", "epochs": 3, "augment.flip_vertical": True, "model_args.zoom": 2}
    assert settings.items() <= plan_settings(**settings).items()


def test_batch_size_covers_all_workers():
    assert plan_settings(workers="16")["batch_size"] >= 16


@pytest.mark.parametrize(
    ("hardware", "settings", "expected"),
    [
        (GPU, {}, LARGE_ENCODER),
        (GPU, {"minutes": 5}, LARGE_ENCODER),
        (GPU, {"minutes": 1}, None),
        (GPU, {"encoder_lr": 1e-5}, None),
        (GPU, {"init": "runs/parent"}, None),
        (GPU, {"model_args.encoder": "test_vit"}, "test_vit"),
        (replace(GPU, gpu_bytes=4e9), {}, None),
        (replace(GPU, get_large_encoder_license=lambda: None), {}, DEFAULT_ENCODER),
        (CPU, {}, None),
    ],
)
def test_large_encoder_needs_memory_time_and_weights(hardware, settings, expected):
    assert plan_settings(hardware=hardware, **settings).get("model_args.encoder") == expected


@pytest.mark.parametrize(
    ("pixel_count", "cache_bytes", "expected"),
    [
        (64e6, 0, "of GPU memory"),
        (640e6, 1e11, "of the cache"),
        (640e6, 1e9, "exceed the cache limit"),
        (1e11, 1e15, "too short"),
    ],
)
def test_gpu_plan_stores_features_where_they_fit(pixel_count, cache_bytes, expected):
    statistics = replace(STREET_SCENES, train_pixels=pixel_count, cache_bytes=cache_bytes)
    _, reasons = build_auto_config(build_config({}), statistics, GPU)
    assert expected in reasons[-1]
    assert any("license apache-2.0" in reason for reason in reasons)


def test_short_budget_uses_subset_at_higher_zoom():
    settings = plan_settings(minutes=1)
    assert settings["train_images"] == 123
    assert settings["features"] == "frames"
    assert settings["model_args.zoom"] > plan_settings(minutes=1, train_images=400)["model_args.zoom"]


def test_subset_is_large_enough_for_rarest_class():
    assert plan_settings(replace(STREET_SCENES, min_image_count=200), minutes=1)["train_images"] == 200


@pytest.mark.parametrize(
    ("statistics_changes", "hardware", "settings"),
    [
        ({}, CPU, {}),
        ({}, CPU, {"minutes": 10}),
        ({}, GPU, {"minutes": 1}),
        ({}, CPU, {"minutes": 1, "model_args.zoom": 0.5}),
        ({"min_image_count": 400}, CPU, {"minutes": 1}),
        ({"cache_bytes": 1e6}, CPU, {"minutes": 1}),
        ({"train_image_count": 10**5, "train_pixels": 10**11, "val_pixels": 10**10}, CPU, {"minutes": 1}),
    ],
)
def test_all_images_are_used_if_subset_does_not_help(statistics_changes, hardware, settings):
    statistics = replace(STREET_SCENES, **statistics_changes)
    assert plan_settings(statistics, hardware, **settings)["train_images"] is None


@pytest.mark.parametrize(("optimizer", "expected"), [("muon", 0.3), ("sgd", None)])
def test_small_dataset_raises_only_decoupled_weight_decay(optimizer, expected):
    statistics = replace(STREET_SCENES, train_image_count=20)
    assert plan_settings(statistics, optimizer=optimizer)["optimizer.weight_decay"] == expected


@pytest.mark.parametrize(
    ("statistics", "expected_share", "expected_area"), [(DEFECTIVE_PARTS, 0.5, 10), (STREET_SCENES, 0, 0)]
)
def test_only_rare_objects_get_object_crops_and_false_positive_loss(statistics, expected_share, expected_area):
    settings = plan_settings(statistics)
    assert settings["augment.object_crop_share"] == expected_share
    assert settings["loss.false_positive_area"] == expected_area


def test_plan_explains_object_crops():
    _, reasons = build_auto_config(build_config({}), DEFECTIVE_PARTS, CPU)
    assert "objects occur in 40 of 400 training images and cover 0.003% of the pixels" in "".join(reasons)


def test_short_budget_keeps_all_images_of_rare_objects():
    assert plan_settings(DEFECTIVE_PARTS, minutes=1)["train_images"] is None


@pytest.mark.parametrize(("statistics", "expected_shrink"), [(DEFECTIVE_PARTS, 1), (STREET_SCENES, 4)])
def test_rare_objects_limit_downscaling(statistics, expected_shrink):
    statistics = replace(statistics, **LARGE_IMAGES, class_widths={"sky": 900, "car": 50}, thinnest_object=("car", 7))
    assert plan_settings(statistics)["shrink"] == expected_shrink


def test_small_rare_objects_get_full_resolution_path():
    assert plan_settings(replace(DEFECTIVE_PARTS, class_widths={"sky": 60, "car": 8}))["model_args.fine"]
