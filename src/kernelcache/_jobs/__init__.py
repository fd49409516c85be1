"""Starts a job under the cache, and replays recordings on workers that see no GPU."""
