"""The designs, data, peers and figures that the studies, the benchmarks and the stress test share."""
