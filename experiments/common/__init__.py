"""What the studies, the benchmarks and the stress test share: designs, data, peers and figures."""
