"""Call R's `lmrob` and `glmrob` at their default settings, where R and its package robustbase are installed."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The script reads the data sets from a binary file, and overwrites that with each fit's coefficients and seconds.
_FIT_EACH = """
args <- commandArgs(TRUE)
path <- args[1]
family <- switch(args[2], poisson = poisson(), bernoulli = binomial(), gamma = Gamma("log"))
shape <- as.integer(args[3:5])
set.seed(1)

fit <- function(x, y) if (is.null(family)) robustbase::lmrob(y ~ x) else robustbase::glmrob(y ~ x, family)

data <- array(readBin(path, "double", prod(shape)), rev(shape))
found <- apply(data, 3, function(rows) {
  start <- Sys.time()
  w <- tryCatch(coef(suppressWarnings(fit(t(rows[-1, ]), rows[1, ]))), error = function(e) rep(NaN, nrow(rows)))
  c(w, as.numeric(Sys.time() - start, units = "secs"))
})
writeBin(as.vector(found), path)
"""


class TimedFits(NamedTuple):
    """Each data set's coefficients, which are NaN if its fit failed, and the time that R took over it."""

    w: np.ndarray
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
    return TimedFits(w=found[:, :-1], seconds=found[:, -1])
