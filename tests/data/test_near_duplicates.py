"""Perceptual hashes find augmented copies of an image, and nothing else."""

import numpy as np

from segcore.data.perceptual_hash import compute_hash, find_matches
from segcore.data.sample_statistics import SampleStatistics, measure_sample
from tests.fixtures.split_samples import compress_as_jpeg, draw_sample


def test_frames_of_fixed_camera_are_not_near_duplicates():
    image, mask = draw_sample(0)
    noise_by_frame = np.random.default_rng(0).integers(0, 4, (40, *image.shape), dtype=np.uint8)
    statistics = SampleStatistics.concatenate([measure_sample(image + noise, mask) for noise in noise_by_frame])
    assert len(set(statistics.find_near_duplicates())) == 40


def test_search_finds_copies_among_many_random_hashes():
    images = [draw_sample(seed)[0] for seed in range(20)]
    references = np.random.default_rng(0).integers(0, 256, (20_000, 16), dtype=np.uint8)
    references[-20:] = [list(compute_hash(image)) for image in images]
    copies = [np.flipud(np.rot90(compress_as_jpeg(image), 3)) for image in images]
    queries = np.uint8([list(compute_hash(copy)) for copy in copies])
    assert find_matches(queries, references).tolist() == [[index, 19_980 + index] for index in range(20)]
