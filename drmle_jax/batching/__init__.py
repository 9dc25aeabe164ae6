"""Many fits at once: grids of radii and batches of data sets, in tiles of bounded size."""
