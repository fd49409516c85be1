"""All four formats hold JSON. Changing bytes seldom keeps it valid, so this also swaps values."""

import random
import re

import atheris

_SCALAR = rb'"(?:[^"\\]|\\.){0,300}"|-?\d[\d.e+-]*|true|false|null'
# What a swap may take out. A name before a colon stays, unless bytes change.
_VALUES = (
    re.compile(rb"(?<=[:,\[])(?:%s)(?=[,\]}])" % _SCALAR),
    re.compile(rb"\[(?:[^][]|\[[^][]*\])*\]|\{[^{}]*\}"),
)
_ODD = [
    *b"null true 0 -1 1 -0.0 1e-320 1e308 1e999 NaN -Infinity 99999999999.9 4294967296".split(),
    *b'[] {} [[]] {"a":1} "" "-" "{0}" "../x" "<script>" "; ; " "argument "'.split(),
    *(rb'"\u%s"' % code for code in (b"0000", b"001b[2J", b"000a", b"d800", b"dcff", b"202e")),
    b"9" * 400,
    b"9" * 5000,
    b'"%s"' % (b"x" * 3000),
    *(b"[" * depth + b"]" * depth for depth in (400, 950, 3000)),
]


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    values = list(rng.choices(_VALUES, (3, 1))[0].finditer(data))
    if not values or rng.random() < 0.3:
        return atheris.Mutate(data, max_size)
    old = rng.choice(values)
    new = rng.choice(_ODD) if rng.random() < 0.6 else rng.choice(values)[0]
    return (data[: old.start()] + new + data[old.end() :])[:max_size]
