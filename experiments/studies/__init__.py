"""One module for each study. Its `run(study)` records findings for the report."""
