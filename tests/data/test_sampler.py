"""Tests of the order of training samples."""

from hypothesis import given
from hypothesis import strategies as st

from segcore.data.sampler import get_batch_positions, get_sample_index


def get_epoch_indices(seed, epoch, sample_count):
    positions = range(epoch * sample_count, (epoch + 1) * sample_count)
    return [get_sample_index(seed, position, sample_count) for position in positions]


@given(seed=st.integers(0, 99), sample_count=st.integers(1, 50), epoch=st.integers(0, 9))
def test_epoch_has_every_sample_once(seed, sample_count, epoch):
    assert sorted(get_epoch_indices(seed, epoch, sample_count)) == list(range(sample_count))


@given(step=st.integers(0, 999), batch_size=st.integers(1, 32), world_size=st.integers(1, 8))
def test_global_batch_does_not_depend_on_world_size(step, batch_size, world_size):
    positions = []
    for rank in range(world_size):
        positions += get_batch_positions(step, batch_size, rank, world_size)
    assert sorted(positions) == list(get_batch_positions(step, batch_size, rank=0, world_size=1))


def test_adjacent_seeds_do_not_share_epochs():
    orders = {tuple(get_epoch_indices(seed, epoch, sample_count=50)) for seed in range(4) for epoch in range(4)}
    assert len(orders) == 16
