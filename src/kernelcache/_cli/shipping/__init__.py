"""The commands that move entries between hosts."""
