"""Two-class data sets: those that install with our dependencies, or a user's folder of CSV files."""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.datasets.anes96 as anes96
from sklearn import datasets

Labelled = tuple[np.ndarray, np.ndarray]

MAX_BYTES, MAX_COLUMNS, MIN_PER_CLASS = 5_000_000, 100, 8


class UnusableData(ValueError):
    """A folder or file that the study cannot use. The message names it, and the cause."""


def installed() -> dict[str, Labelled]:
    """Three data sets from scikit-learn and statsmodels."""
    cancer: Any = datasets.load_breast_cancer(return_X_y=True)
    iris: Any = datasets.load_iris(return_X_y=True)
    election: Any = anes96.load_pandas().data
    return {
        "breast cancer": (cancer[0], 1.0 * cancer[1]),
        "iris, last two species": (iris[0][50:], iris[1][50:] - 1.0),
        "1996 US election": (election.drop(columns="vote").to_numpy(float), election["vote"].to_numpy(float)),
    }


def read_folder(folder: Path) -> dict[str, Labelled]:
    """Every CSV file of a folder, by file name."""
    if not folder.is_dir():
        raise UnusableData(f"{folder} is not a folder.")
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".csv" and not path.name.startswith("."))
    if not files:
        raise UnusableData(f"{folder} holds no .csv file.")
    return {path.name: read_file(path) for path in files}


def exit_unless_usable(folder: Path | None) -> None:
    """Stop with the cause before any long work starts, if a folder was given and cannot be used."""
    try:
        if folder:
            read_folder(folder)
    except UnusableData as error:
        sys.exit(str(error))


def read_file(path: Path) -> Labelled:
    """The features and 0/1 labels of a CSV file with a `label` column of two values and numbers elsewhere."""
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(
                f"it is over {MAX_BYTES // 10**6} MB, too large for thousands of fits. Take a sample of its rows"
            )
        return _as_labelled(pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", header=None, dtype=str))
    except UnicodeError:
        raise UnusableData(f"{path}: it is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, OSError, csv.Error) as error:
        raise UnusableData(f"{path}: {str(error).strip().rstrip('.')}.") from None


def _as_labelled(cells: Any) -> Labelled:
    cells = (
        cells.apply(lambda column: column.str.strip()).replace("", np.nan).dropna(how="all").dropna(how="all", axis=1)
    )
    if cells.empty:
        raise ValueError("it is empty")
    names = cells.iloc[0].str.lower()
    if list(names).count("label") != 1:
        raise ValueError(
            f"its first row must be the header, with one column 'label', but begins {cells.iloc[0].tolist()[:5]}"
        )
    if names.isna().any():
        raise ValueError("a column has no name. If it holds row numbers, delete it")
    if not 2 <= len(names) <= MAX_COLUMNS + 1:
        raise ValueError(f"it needs 1 to {MAX_COLUMNS} columns beside 'label', but has {len(names) - 1}")
    rows, is_label = cells.iloc[1:], (names == "label").to_numpy()
    numbers = rows.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    for row, column in np.argwhere(rows.isna().to_numpy() | (~np.isfinite(numbers) & ~is_label))[:1]:
        value = rows.iat[row, column]
        fault = (
            "is empty or marked as missing"
            if pd.isna(value)
            else f"holds {value!r}, which is not a finite number with '.' for its decimal point"
        )
        raise ValueError(f"column {cells.iat[0, column]!r} in data row {row + 1} {fault}")
    labels = numbers[:, is_label] if np.isfinite(numbers[:, is_label]).all() else rows.loc[:, is_label].map(str.lower)
    classes, y, counts = np.unique(np.ravel(labels), return_inverse=True, return_counts=True)
    if len(classes) != 2 or counts.min() < MIN_PER_CLASS:
        found = dict(zip(classes[:5].tolist(), counts[:5].tolist(), strict=True))
        raise ValueError(f"'label' must take two values, each in at least {MIN_PER_CLASS} rows, but has {found}")
    return numbers[:, ~is_label], y.astype(float)
