import pytest

from segcore import UserError
from segcore.distillation.labeling_plan import LabelingOptions, choose_chunk_indices, choose_view_count


@pytest.mark.parametrize(("pixel_budget", "expected_count"), [(50, 1), (250, 2), (599, 3), (1000, 6)])
def test_view_count_is_largest_that_fits_budget(pixel_budget, expected_count):
    assert choose_view_count([1, 2, 3, 6], 100, pixel_budget) == expected_count


def test_chunks_are_evenly_spaced_if_budget_is_short():
    assert choose_chunk_indices(10, pixel_count=100, pixel_budget=20) == [2, 7]


def test_flipped_views_need_teacher_that_allows_flips():
    with pytest.raises(UserError, match="views=2 includes flipped images"):
        LabelingOptions(2, 0.8, None).get_view_counts(allows_flip=False)
