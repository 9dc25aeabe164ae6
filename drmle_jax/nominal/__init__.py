"""Cells, weights and means: the law around which the balls are drawn."""
