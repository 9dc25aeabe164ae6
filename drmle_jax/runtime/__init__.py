"""How programs run: conversions, compiling, padding, threads, devices and loops. Nothing here knows any statistics."""
