"""The primal-dual interior-point method, which solves every problem that the package accepts."""
