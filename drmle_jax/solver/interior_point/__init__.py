"""The primal-dual interior-point method, which solves every problem that the package accepts.

| Module | Holds |
|---|---|
| `fit` | the whole method: start, iterate, settle the coefficients, certify, and resume if need be |
| `inputs` | what the earlier stages hand over, and the checks on it |
| `kkt` | the optimality conditions, made of `blocks` and the `regulariser` |
| `first_point` | where the iteration starts |
| `phases` | the phases of the iteration, and the transitions between them |
| `loop` | one iteration: measure the point, change phase, take a step |
| `step`, `newton` | Mehrotra's predictor and corrector; and the linear system that both solve |
| `settle` | the coefficients that are returned for the last point |
"""
