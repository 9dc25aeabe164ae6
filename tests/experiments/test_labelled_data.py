import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

from experiments.common.labelled_data import MAX_BYTES, UnusableData, read_file, read_folder
from experiments.studies.logistic import auc

CLEAN = "label,a,b\n" + "".join(f"{i % 2},{i}.5,{-i}\n" for i in range(20))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("label", "Label"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ") + "\n,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n0,", "\nno,").replace("\n1,", "\nYes,"),
    ],
)
def test_files_as_people_save_them_read_alike(text, tmp_path):
    (tmp_path / "data.CSV").write_text(text, encoding="utf-8", newline="")
    x, y = read_folder(tmp_path)["data.CSV"]
    assert_array_equal(x, np.column_stack([np.arange(20) + 0.5, -np.arange(20)]))
    assert_array_equal(y, np.arange(20) % 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("label", "y").encode(), "column 'label'"),
        (CLEAN.replace("3.5", "").encode(), "column 'a' in data row 4 is empty"),
        (CLEAN.replace(",", ";").replace(".", ",").encode(), "decimal point"),
        (CLEAN.replace("\n1,1.5", "\n2,1.5").encode(), "two values"),
        (("," + CLEAN.replace("\n", "\n7,")[:-2]).encode(), "no name"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"0" * (MAX_BYTES + 1), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_named_with_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(UnusableData, match=rf"bad\.csv: .*{cause}"):
        read_file(tmp_path / "bad.csv")


def test_auc_is_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    y, predictor = rng.integers(2, size=50), rng.integers(5, size=50)
    assert_allclose(auc(np.stack([predictor, 0 * predictor]), y), [roc_auc_score(y, predictor), 0.5])
