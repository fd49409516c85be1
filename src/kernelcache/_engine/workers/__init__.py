"""Compiling side by side, in threads and forked processes."""
