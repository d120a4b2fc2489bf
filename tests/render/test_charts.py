"""Tests of the matplotlib charts."""

import warnings

from segcore.render.charts import plot_confusion_matrix


def test_plotting_leaves_warning_filters_unchanged():
    filters = list(warnings.filters)
    plot_confusion_matrix([[1, 0], [0, 1]], ["a", "b"])
    assert warnings.filters == filters
