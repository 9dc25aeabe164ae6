"""Benchmarks. Each times the library and a peer in the same run."""
