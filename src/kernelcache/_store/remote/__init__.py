"""Remotes. A job imports only `client`; all else runs in its helper or in a command."""
