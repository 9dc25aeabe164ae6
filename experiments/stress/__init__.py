"""The stress test runs the solver on random hard problems, and an independent judge checks each fit."""
