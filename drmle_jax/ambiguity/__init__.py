"""The marginal ball, the conditional balls, and the worst case of a given model."""
