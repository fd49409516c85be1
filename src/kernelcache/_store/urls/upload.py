"""Publishes a bundle."""

from __future__ import annotations

import os

from kernelcache._host.settings import Settings, urls
from kernelcache._model.blob import Blob
from kernelcache._store.bundle import Bundle
from kernelcache._store.network.failures import Unavailable, described
from kernelcache._store.network.watch import Watch, movement, unseen_time
from kernelcache._store.urls import progress
from kernelcache._store.urls.servers import server_of
from kernelcache._store.urls.source import Label

# How many times KERNELCACHE_REMOTE_TIMEOUT the server may be silent. A registry hashes an upload
# and copies it to its own store before it answers.
_PATIENCE = 20


def publish(bundle: Bundle, url: str, label: Label, now: Settings) -> str | None:
    """Returns the digest of an image. Raises Unavailable."""
    whole, token = bundle.whole(), now.http_token.text if now.http_token else None
    with progress.bar(f"Publishing {urls.shown(url)}", os.getpid()) as show:

        def send() -> str | None:
            moved = movement()

            def read(at: int, size: int) -> bytes:
                moved()  # also while a large bundle is hashed
                show(at + size, len(whole))
                return whole[at : at + size]

            server = server_of(url, token, 0, checks_signatures=bool(now.trusted_keys))
            return server.publish(Blob(len(whole), read), label)

        try:
            return Watch(send).result(_PATIENCE * now.remote_timeout + unseen_time(len(whole)))
        except Exception as error:
            raise Unavailable(described(error, url)) from None
