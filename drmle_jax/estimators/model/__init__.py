"""A generalised linear model and its data, in NumPy: means, information, deviances and dispersions.

Shapes are written with these letters. The K axis is absent for a scalar family, except in `ResponseMoments`.

| Letter | Counts |
|---|---|
| N | the user's rows |
| A | the entries of a sample, each of which stands for one or more equal observations |
| C | the cells |
| d, D | the user's coded columns; and the standardised ones, with the intercept |
| M | the coefficients as the user sees them |
| K | the dimension of T(y) |
| F | the data sets that are handled at once, such as folds or resamples |
| L | the settings that each is fitted at |
"""
