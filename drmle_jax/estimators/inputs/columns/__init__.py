"""A user's table as numbers.

| Module | Holds |
|---|---|
| `table` | X as a matrix or a data frame, and the checks for missing values |
| `levels` | a category's levels, and how a value is recognised as one of them |
| `size` | the refusal of columns that memory cannot hold |
| `column` | what one column of X holds, and its numbers |
| `expression` | a function of columns in a formula, such as a spline |
| `terms` | products of columns and expressions, with their names and their reference levels |
| `formula` | the terms that a formula asks for |
| `coding` | all the terms of a model, with its intercept and its exposure |
"""

from drmle_jax.estimators.inputs.columns.coding import Coding
from drmle_jax.estimators.inputs.columns.size import check_design
from drmle_jax.estimators.inputs.columns.table import (
    Matrix,
    RawTable,
    as_numbers,
    as_table,
    dense,
    refuse_missing,
    shape_of,
)

__all__ = [
    "Coding",
    "Matrix",
    "RawTable",
    "as_numbers",
    "as_table",
    "check_design",
    "dense",
    "refuse_missing",
    "shape_of",
]
