"""Lists, finds and selects the entries of every tier."""
