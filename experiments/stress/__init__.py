"""The solver on random hard problems, beside an independent judge."""
