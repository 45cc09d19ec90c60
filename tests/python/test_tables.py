"""The columns and frames of polars, as `ArrayLike` arguments."""

import datetime

import polars as pl
import pytest
from probe import ops


def test_frame_columns_are_converted_separately():
    frame = pl.DataFrame({"a": [2**53 + 1, 3], "b": [1.0, 2.0], "c": [True, False]})
    assert ops.converted(frame, "int64").to_numpy().tolist() == [[2**53 + 1, 1, 1], [3, 2, 0]]


def test_nested_column_has_two_axes():
    assert ops.converted(pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)), "int64").to_numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize("column", [[1, None], [datetime.date(2020, 1, 1)], [[1.0, None]], ["1"]])
@pytest.mark.parametrize("create", [pl.Series, lambda column: pl.DataFrame({"a": column})])
def test_nulls_dates_and_text_are_refused(create, column):
    with pytest.raises((BufferError, TypeError)):
        ops.converted(create(column), "float64")
