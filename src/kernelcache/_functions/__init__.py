"""`jit_cache` and shortcuts: caching a Python function by all that it can reach."""
