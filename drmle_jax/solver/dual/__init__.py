"""The joint dual of Theorem 3.3, minimised by jaxopt.

| Module | Holds |
|---|---|
| `joint_dual`, `rounding` | the function, with its kinks rounded |
| `jaxopt_solver`, `quasi_newton` | the solver, and its steps at one width of the rounding |
| `path` | a fit by the solver that the user names, in which the width falls in stages |
| `fit`, `pose`, `sample`, `certificate` | the default for a large fit, where one narrow width will do |
| `ties` | the end of that fit, if its worst groups tie |
| `kinks`, `derivatives` | the exact optimum of that fit, and its derivatives |
"""
