"""Two-class data sets: those that install with our dependencies, or a user's folder of CSV files."""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.datasets.anes96 as anes96
from sklearn import datasets

# Arbitrary: the logistic study makes thousands of fits to each file, so files must be small.
MAX_BYTES = 5_000_000
MAX_COLUMNS = 100
# Arbitrary: a quarter of the rows then holds at least two of each class.
MIN_PER_CLASS = 8
# Arbitrary: an error message quotes at most this many values.
_MOST_QUOTED = 5


class Labelled(NamedTuple):
    """Features with no intercept column, shape (n, d), and labels that are 0.0 or 1.0."""

    x: np.ndarray
    y: np.ndarray


class UnusableData(ValueError):
    """A folder or file that the study cannot use. The message names it, and the cause."""


def load(folder: Path | None) -> dict[str, Labelled]:
    """Return the data sets of the user's folder by name, or the installed ones if there is no folder."""
    return installed() if folder is None else read_folder(folder)


def installed() -> dict[str, Labelled]:
    """Return three data sets from scikit-learn and statsmodels."""
    cancer_x, diagnosis = map(np.asarray, datasets.load_breast_cancer(return_X_y=True))
    iris_x, species = map(np.asarray, datasets.load_iris(return_X_y=True))
    last_two = species > 0
    election = pd.DataFrame(anes96.load_pandas().data)
    vote = election["vote"].to_numpy(float)
    return {
        "breast cancer": Labelled(x=cancer_x, y=diagnosis.astype(float)),
        "iris, last two species": Labelled(x=iris_x[last_two], y=species[last_two] - 1.0),
        "1996 US election": Labelled(x=election.drop(columns="vote").to_numpy(float), y=vote),
    }


def exit_unless_usable(folder: Path | None) -> None:
    """Stop with the cause before any long work starts, if a folder was given and cannot be used."""
    if folder is None:
        return
    try:
        read_folder(folder)
    except UnusableData as error:
        sys.exit(str(error))


def read_folder(folder: Path) -> dict[str, Labelled]:
    """Read every CSV file of a folder that is not hidden, and return the data by file name."""
    if not folder.is_dir():
        raise UnusableData(f"{folder} is not a folder.")
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".csv" and not path.name.startswith("."))
    if not files:
        raise UnusableData(f"{folder} holds no .csv file.")
    return {path.name: read_file(path) for path in files}


def read_file(path: Path) -> Labelled:
    """Read a CSV file that has a header, a `label` column of two values, and numbers elsewhere."""
    try:
        return _as_labelled(_read_text(path))
    except UnicodeError:
        raise UnusableData(f"{path}: it is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, OSError, csv.Error) as error:
        cause = str(error).strip().rstrip(".")
        raise UnusableData(f"{path}: {cause}.") from None


def _read_text(path: Path) -> pd.DataFrame:
    """Return the file's entries as stripped text, header included, without its blank rows and columns."""
    size = path.stat().st_size
    if size == 0:
        raise ValueError("it is empty")
    if size > MAX_BYTES:
        megabytes = MAX_BYTES // 10**6
        raise ValueError(f"it is over {megabytes} MB, too large for thousands of fits. Take a sample of its rows")
    text = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", header=None, dtype=str)
    text = text.map(str.strip, na_action="ignore").replace("", np.nan)
    text = text.dropna(how="all", axis="index").dropna(how="all", axis="columns")
    if text.empty:
        raise ValueError("it is empty")
    return text


def _as_labelled(text: pd.DataFrame) -> Labelled:
    header = text.iloc[0]
    rows = text.iloc[1:]
    is_label = _find_label_column(header)
    numbers = rows.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    _check_entries(header, rows, is_not_a_number=~np.isfinite(numbers) & ~is_label)

    labels = numbers[:, is_label]
    if not np.isfinite(labels).all():
        labels = rows.loc[:, is_label].map(str.lower)
    return Labelled(x=numbers[:, ~is_label], y=_as_zero_or_one(np.ravel(labels)))


def _find_label_column(header: pd.Series) -> np.ndarray:
    """Check the header, and return the mask of its one column called `label`."""
    names = header.str.lower()
    if list(names).count("label") != 1:
        beginning = header.tolist()[:_MOST_QUOTED]
        raise ValueError(f"its first row must be the header, with one column 'label', but begins {beginning}")
    if names.isna().any():
        raise ValueError("a column has no name. If it holds row numbers, delete it")
    features = len(names) - 1
    if not 1 <= features <= MAX_COLUMNS:
        raise ValueError(f"it needs 1 to {MAX_COLUMNS} columns beside 'label', but has {features}")
    return (names == "label").to_numpy()


def _check_entries(header: pd.Series, rows: pd.DataFrame, is_not_a_number: np.ndarray) -> None:
    """Raise an error for the first entry that is missing, or that should be a number and is not."""
    faults = np.argwhere(rows.isna().to_numpy() | is_not_a_number)
    if len(faults) == 0:
        return
    row, column = faults[0]
    value = rows.iat[row, column]
    where = f"column {header.iat[column]!r} in data row {row + 1}"
    if pd.isna(value):
        raise ValueError(f"{where} is empty or marked as missing")
    raise ValueError(f"{where} holds {value!r}, which is not a finite number with '.' for its decimal point")


def _as_zero_or_one(labels: np.ndarray) -> np.ndarray:
    """Code the two classes in their sorted order."""
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(classes) != 2 or counts.min() < MIN_PER_CLASS:
        found = dict(zip(classes[:_MOST_QUOTED].tolist(), counts[:_MOST_QUOTED].tolist(), strict=True))
        raise ValueError(f"'label' must take two values, each in at least {MIN_PER_CLASS} rows, but has {found}")
    return codes.astype(float)
