"""Each benchmark is a module whose `run(data_folder)` returns a table. Any peer is timed in the same run.

The first line of a module's docstring is printed as the caption of its table.
"""
