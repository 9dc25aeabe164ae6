"""The studies, the benchmarks and the stress test. The studies and benchmarks use only the library's public names."""
