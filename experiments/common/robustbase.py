"""Call R's `lmrob` and `glmrob` at their default settings, where R and its package robustbase are installed."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The script reads the data sets from a binary file, and overwrites that with the fields of `TimedFits`.
_FIT_EACH = """
args <- commandArgs(TRUE)
path <- args[1]
family <- switch(args[2], poisson = poisson(), bernoulli = binomial(), gamma = Gamma("log"))
shape <- as.integer(args[3:5])
set.seed(1)

fit <- function(x, y) if (is.null(family)) robustbase::lmrob(y ~ x) else robustbase::glmrob(y ~ x, family)

or_nan <- function(values, size) {
  values <- tryCatch(suppressWarnings(as.numeric(values)), error = function(e) NULL)
  if (length(values) == size) values else rep(NaN, size)
}

data <- array(readBin(path, "double", prod(shape)), rev(shape))
found <- apply(data, 3, function(rows) {
  start <- Sys.time()
  model <- tryCatch(suppressWarnings(fit(t(rows[-1, , drop = FALSE]), rows[1, ])), error = function(e) NULL)
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  w <- or_nan(coef(model), nrow(rows))
  std_error <- or_nan(sqrt(diag(vcov(model))), nrow(rows))
  c(w, std_error, or_nan(weights(model, type = "robustness"), ncol(rows)), seconds)
})
writeBin(as.vector(found), path)
"""


class TimedFits(NamedTuple):
    """Each data set's coefficients, their errors, its rows' weights and R's time. What R could not find is NaN."""

    w: np.ndarray
    std_error: np.ndarray
    row_weight: np.ndarray
    seconds: np.ndarray


@functools.cache
def is_installed() -> bool:
    """Return whether R is on the path and can load robustbase."""
    if shutil.which("Rscript") is None:
        return False
    return subprocess.run(["Rscript", "-e", "library(robustbase)"], capture_output=True).returncode == 0


def fit_each(family: str, x: np.ndarray, y: np.ndarray) -> TimedFits:
    """Fit R data sets. x has shape (R, n, 1 + d) with its intercept first, and y has shape (R, n)."""
    # R adds its own intercept, so y takes that column's place.
    data = np.concatenate([y[..., None], x[..., 1:]], axis=-1)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "fit.R")
        script.write_text(_FIT_EACH)
        numbers = Path(folder, "numbers")
        data.tofile(numbers)
        subprocess.run(["Rscript", script, numbers, family, *map(str, data.shape)], check=True, capture_output=True)
        found = np.fromfile(numbers).reshape(len(x), -1)
    columns = x.shape[-1]
    w, std_error, row_weight = np.split(found[:, :-1], [columns, 2 * columns], axis=1)
    return TimedFits(w=w, std_error=std_error, row_weight=row_weight, seconds=found[:, -1])
