"""Confidence sets from raw data, whose coverage holds at every sample size.

"A fraction eps is corrupted" has two readings, and every set here holds under both:

- the law is corrupted: the data are independent draws from a law within TV eps of the model;
- the sample is corrupted: someone saw a clean sample, and replaced floor(n eps) of its points.

These functions compute in float64, return NumPy, and cannot be traced.
"""
