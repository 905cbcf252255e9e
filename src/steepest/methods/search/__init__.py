"""Searches over any vector of parameters, in NumPy."""
