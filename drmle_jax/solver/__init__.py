"""Two methods for Theorem 3.3, and their certificates. Start reading at `solve.py`.

Statements are numbered as in the first paper: Nguyen, Zhang, Blanchet and Georghiou, "Distributionally Robust
Parametric Maximum Likelihood Estimation".
"""
