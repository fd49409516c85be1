"""Bundles by URL: downloading them once for a host, and publishing them."""
