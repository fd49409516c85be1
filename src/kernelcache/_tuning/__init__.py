"""Choosing the fastest of several candidates, and storing the choice."""
