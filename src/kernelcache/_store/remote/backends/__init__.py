"""One file for each kind of remote store."""
