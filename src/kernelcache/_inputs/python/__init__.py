"""The scan: finds the code and the values that a Python function can reach, without running it."""
