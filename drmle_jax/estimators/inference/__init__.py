"""Standard errors and intervals for the true coefficients.

No interval that is centred on a shrunken fit covers, so these refit the sample with no radius, shift or penalty.

| Module | Holds |
|---|---|
| `firth` | the bias-reduced fit of many data sets |
| `refit` | that fit to the sample, with its dispersion |
| `units` | which parts of the sample are independent |
| `sandwich`, `errors` | the standard errors, and the choice between the model's and the sandwich's |
| `intervals` | the table of `conf_int`, in the user's coefficients |
| `bootstrap` | intervals from refits with random weights |
"""
