"""The doctor's checks of layers, keys and the remote. What is not set up is not mentioned."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator

from kernelcache._host.settings import PUBLIC_KEY
from kernelcache._host.settings.config import settings
from kernelcache._reports import words
from kernelcache._reports.entries import tiers
from kernelcache._reports.forecast import verdict
from kernelcache._reports.forecast.host import Host
from kernelcache._reports.health.checks import FAULT, OK, WARNING, Finding
from kernelcache._store import signing
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.remote.backend import NoListing
from kernelcache._store.remote.link import LEASE, READ, WRITE, Link

_MAX_CAUSES = 3
_REMEDIES = {
    READ: "Check KERNELCACHE_REMOTE, the network, and the credentials in the store's variables.",
    "list": "Check that the bucket exists, and allow listing it: `pull` and fetching ahead do.",
    WRITE: "Allow writing and deleting, or set KERNELCACHE_REMOTE_MODE=read.",
    LEASE: "The store needs conditional writes, or racing hosts each compile.",
}


def read_only() -> Iterator[Finding]:
    unusable: dict[str, str] = {}
    opened = tiers.open_layers(unusable.__setitem__)
    for name, why in unusable.items():
        remedy = "Replace it, or drop it from KERNELCACHE_READ_ONLY."
        yield Finding("read-only", FAULT, f"{name}: {why}", remedy)
    for layer in opened:
        found = verdict.check([tiers.of_layer(layer)], Host(), signing.Keys(settings()))
        detail = "; ".join([f"{layer.name}: {found}", *map(str, found.misses[:_MAX_CAUSES])])
        if found.entries and not found.misses:
            yield Finding("read-only", OK, detail)
            continue
        is_useless = found.misses and not (
            found.fitting or any(g.traces_only for g in found.misses)
        )
        remedy = f"Build it on this image. For details: kernelcache check {shlex.quote(layer.name)}"
        yield Finding("read-only", FAULT if is_useless else WARNING, detail, remedy)


def keys() -> Iterator[Finding]:
    now = settings()
    try:
        if now.signing_key:
            public = signing.Signer(now.signing_key).public
            yield Finding("keys", OK, f"new entries are signed for {PUBLIC_KEY}{public.hex()}")
        if now.trusted_keys:
            count = len(signing.verifiers(now.trusted_keys))
            detail = f"entries from elsewhere need a signature. Trusted keys: {count}"
            yield Finding("keys", OK, detail)
    except signing.KeyProblem as problem:
        yield Finding("keys", FAULT, str(problem), "`kernelcache keygen` makes a pair of keys.")


def remote() -> Iterator[Finding]:
    now = settings()
    if now.remote is None:
        return
    use = READ
    try:
        link = Link(now)
        link.probe(READ)
        started = time.perf_counter()
        link.probe(READ)  # the first has paid for the connection
        took = words.duration((time.perf_counter() - started) * 1e3)
        use = "list"
        try:
            next(link.listing(None if link.name.startswith("http") else "0" * 16), None)
        except NoListing as error:
            remedy = "Allow PROPFIND: `pull`, `gc --remote` and fetching ahead need it."
            yield Finding("remote", WARNING, f"{now.remote}: {error}", remedy)
        for use in (WRITE, LEASE) if link.writes else ():
            link.probe(use)
    except Unavailable as error:
        status = WARNING if use == LEASE else FAULT
        yield Finding("remote", status, f"cannot {use} {now.remote}: {error}", _REMEDIES[use])
    else:
        able = "read and written" if link.writes else "read"
        yield Finding("remote", OK, f"{now.remote} can be {able}, and answers in {took}")
