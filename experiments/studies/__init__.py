"""Each module is one study. Its `run(study)` records findings for the report."""
