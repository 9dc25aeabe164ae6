"""Simulation of the robust MLE's large-sample behaviour (Theorem 4.3 and Lemma 4.4)."""

from drmle_jax.consistency.simulate import Simulation, simulate

__all__ = ["Simulation", "simulate"]
