"""Remotes. A job imports only `client`; all else runs in its courier or in a command."""
