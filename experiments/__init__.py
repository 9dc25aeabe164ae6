"""The studies and benchmarks. They use the library's public names only."""
