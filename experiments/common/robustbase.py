"""R's `lmrob` and `glmrob`, at their default settings, where R and its package robustbase are installed."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_FIT_EACH = """
args <- commandArgs(TRUE); shape <- as.integer(args[3:5]); set.seed(1)
data <- array(readBin(args[1], "double", prod(shape)), rev(shape))
family <- switch(args[2], poisson = poisson(), bernoulli = binomial(), gamma = Gamma("log"))
fit <- function(x, y) if (is.null(family)) robustbase::lmrob(y ~ x) else robustbase::glmrob(y ~ x, family)
found <- apply(data, 3, function(rows) {
  start <- Sys.time()
  w <- tryCatch(coef(suppressWarnings(fit(t(rows[-1, ]), rows[1, ]))), error = function(e) rep(NaN, nrow(rows)))
  c(w, as.numeric(Sys.time() - start, units = "secs"))
})
writeBin(as.vector(found), args[1])
"""


@functools.cache
def is_installed() -> bool:
    command = ["Rscript", "-e", "library(robustbase)"]
    return bool(shutil.which("Rscript")) and not subprocess.run(command, capture_output=True).returncode


def fit_each(family: str, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For x (R, n, 1 + d) with its intercept and y (R, n): the fits, NaN where one failed, and their seconds."""
    data = np.concatenate([y[..., None], x[..., 1:]], axis=-1)
    with tempfile.TemporaryDirectory() as folder:
        script, numbers = Path(folder, "fit.R"), Path(folder, "numbers")
        script.write_text(_FIT_EACH)
        data.tofile(numbers)
        subprocess.run(["Rscript", script, numbers, family, *map(str, data.shape)], check=True, capture_output=True)
        found = np.fromfile(numbers).reshape(len(x), -1)
    return found[:, :-1], found[:, -1]
