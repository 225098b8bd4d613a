"""A base in fewer than 16 bits: rounded to 4 as it loads, or decoded from MXFP4 or FP8."""
