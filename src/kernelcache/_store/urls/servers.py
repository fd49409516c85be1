"""The server that a URL names."""

from __future__ import annotations

from kernelcache._store.network.failures import Denied
from kernelcache._store.urls.source import BundleServer


def server_of(
    url: str, token: str | None, max_size: int, *, checks_signatures: bool
) -> BundleServer:
    """Makes no request."""
    scheme = url.partition("://")[0]
    if scheme.startswith("http"):
        from kernelcache._store.urls.web import Web

        return Web(url, token, checks_signatures=checks_signatures)
    if scheme == "oci":
        from kernelcache._store.urls.registry import Registry

        return Registry(url, max_size)
    try:
        from kernelcache._store.urls.bucket import Bucket
    except ImportError:
        raise Denied(f"{scheme}:// needs a library: pip install obstore") from None
    return Bucket(url)
