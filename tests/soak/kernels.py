"""The cached functions. Each result follows from its arguments, so any mix-up shows."""

import hashlib
import os
import time

import kernelcache


def expected(*what):
    """From 1 to 32 KiB, so that most flipped bits land in a payload."""
    stream = hashlib.shake_128(repr(what).encode())
    return stream.digest(1024 + stream.digest(1)[0] * 124)


def _compile(*what):
    time.sleep(0.002)  # so that others find the lock taken, and signals land inside
    return expected(*what)


class Reversed:
    def encode(self, result):
        return result["code"][::-1]

    def decode(self, data):
        return {"code": data[::-1]}


class Rejected(Exception):
    pass


@kernelcache.jit_cache
def plain(n):
    return _compile("plain", n)


@kernelcache.jit_cache(codec=Reversed())
def coded(n):
    return {"code": _compile("coded", n)}


@kernelcache.jit_cache
def nested(n):
    return plain(n) + _compile("nested", n)


@kernelcache.jit_cache
def forking(n):
    """Its child is born while the lock is held."""
    child = os.fork()
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    return _compile("forking", n)


@kernelcache.jit_cache
def failing(n):
    raise Rejected(_compile("failing", n))


def _keyed(n):
    return kernelcache.compile_and_cache(n, lambda: _compile("keyed", n))


def _rejected(n):
    try:
        failing(n)
    except Rejected as error:
        return error.args[0]


CACHED = [plain, coded, nested, forking]
# A weight, a call, and what it must return.
CALLS = [
    (45, plain, lambda n: expected("plain", n)),
    (30, coded, lambda n: {"code": expected("coded", n)}),
    (12, nested, lambda n: expected("plain", n) + expected("nested", n)),
    (8, _keyed, lambda n: expected("keyed", n)),
    (3, forking, lambda n: expected("forking", n)),
    (2, _rejected, lambda n: expected("failing", n)),
]
