"""The primal-dual interior-point method for Theorem 3.3. docs/solver.md derives it."""
