"""The ambiguity set, which is a ball of cell weights and a ball of means in each cell, and a model's worst case."""
