"""Compiles recorded requests on workers that see no GPU."""
