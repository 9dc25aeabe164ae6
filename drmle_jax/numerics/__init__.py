"""What the kernels compute with: stable forms of exp and log, roots, reductions and small linear algebra.

Nothing here knows of families or of robustness.
"""
