"""Watches a running compile for the files, variables and programs that it uses."""
