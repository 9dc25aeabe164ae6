"""Standard errors and intervals for the true coefficients.

No interval that is centred on a shrunken fit covers, so these refit the sample with no radius, shift or penalty.

| Module | Holds |
|---|---|
| `firth` | the bias-reduced fit of many data sets |
| `refit` | that fit to the sample, with its dispersion |
| `leverage` | each independent unit's part of the information |
| `sandwich`, `freedom` | covariances from the spread of those units, and their degrees of freedom |
| `errors` | the one covariance from which all errors and tests come, and the rule for its kind |
| `reference`, `estimates` | the design without its reference levels; and the refit in the user's coefficients |
| `plain` | the estimates with no screening, which `summary` shows beside the screened ones |
| `footprint` | the refusal of a refit that memory cannot hold |
| `intervals` | the table of `conf_int` |
| `contrasts`, `terms`, `means` | sums of coefficients, the test of each term, and intervals for the mean |
| `bootstrap` | intervals from refits with random weights |
"""
