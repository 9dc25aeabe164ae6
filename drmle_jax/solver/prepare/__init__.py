"""The work that all radii share: well-scaled coordinates, starting points, and the test for separation."""
