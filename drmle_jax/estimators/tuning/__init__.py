"""The choice of the ridge weight, the radius and the shift, and the fit there. Call it under `jax.enable_x64`.

| Module | Holds |
|---|---|
| `footprint` | the refusal of a fit that memory cannot hold |
| `solver` | the call of `sweep`, and the ridge fits that only guide a choice |
| `folds`, `held_out` | cross-validation folds, and the scores and weights of settings on them |
| `levels` | which held-out observations have a level that the rest lack |
| `ridge_path`, `ridge` | the ridge fits with their marginal likelihoods, and the choice among them |
| `robust_step` | the robust fits, once the ridge weight is settled |
| `radius_gain` | whether any radius is worth trying |
| `radius`, `shift` | the choices of the radius, and of a shift among rows |
| `worst_group` | the choice of a shift among groups, and of the ridge weight there |
| `tune` | the choices in their order |
| `final_fit` | the fit at the chosen values, with its warnings |
"""
