"""Looks inside the kernels of an entry. Nothing here loads, runs or unpickles what it holds."""
