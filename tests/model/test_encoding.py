"""Arguments encode alike exactly when they are the same."""

import collections
import dataclasses
import enum
import functools
import json
import math
import pathlib
import struct
from typing import NamedTuple

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelcache
from kernelcache._model.decoding import decode
from kernelcache._model.encoding import MAX_DEPTH, MAX_VALUES, Encoder, show
from kernelcache._model.errors import Unencodable

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True)
class Box:
    item: object


class Mode(enum.IntEnum):
    OFF = 0
    ON = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def text(value):
    return json.dumps(Encoder().encode(value))


def same(a, b):
    """The rule, written without the encoder."""
    if type(a) is not type(b):
        return False
    if isinstance(a, float):
        return struct.pack("d", a) == struct.pack("d", b)
    if isinstance(a, Box):
        return same(a.item, b.item)
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict):
        a, b = list(a.items()), list(b.items())
    if isinstance(a, (frozenset, list)):
        return len(a) == len(b) and all(any(same(x, y) for y in b) for x in a)
    return a == b


def values_from(atoms):
    return st.recursive(
        atoms,
        lambda inner: st.one_of(
            st.lists(inner, max_size=2),
            st.lists(inner, max_size=2).map(tuple),
            st.builds(Pair, inner, inner),
            st.builds(Box, inner),
            st.frozensets(atoms, max_size=2),
            st.dictionaries(atoms, inner, max_size=2),
        ),
        max_leaves=4,
    )


# Few and easily confused, so that pairs often nearly agree.
CONFUSED = [0, 1, 0.0, -0.0, 1.0, True, False, None, "1", b"1", "", "tuple", Mode.ON, Mode.OFF]
close = values_from(st.sampled_from(CONFUSED))
wide = values_from(
    st.one_of(st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.booleans())
)


@seeded
@given(st.lists(close, min_size=2, max_size=8))
def test_values_encode_alike_exactly_when_they_are_the_same(values):
    for a in values:
        for b in values:
            assert (text(a) == text(b)) == same(a, b)


@seeded
@given(wide | close)
def test_an_encoding_decodes_to_the_same_value(value):
    assert same(decode(json.loads(text(value))), value)
    assert show(Encoder().encode(value))


@seeded
@given(st.lists(close, min_size=2, max_size=8))
def test_memory_never_confuses_arguments(values):
    cached = kernelcache.jit_cache(lambda value: [value])
    with kernelcache.override(disable=True):
        first = [cached(value) for value in values]
        for value, result in zip(values, first, strict=True):
            assert same(result[0], value)
            assert cached(value) is result


@pytest.mark.parametrize(
    "value",
    [
        10**5000,
        math.nan,
        -math.inf,
        1 + 2j,
        range(1, 9, 2),
        slice(None, 3),
        ...,
        "\udc80",
        Access.READ | Access.WRITE,
        collections.OrderedDict(b=1, a=2),
        pathlib.Path("a/b"),
        numpy.dtype("float16"),
        numpy.float32(-0.0),
        numpy.int64,
        functools.partial(max, 1, key=abs),
        math,
    ],
    ids=lambda value: type(value).__name__,
)
def test_less_common_values_come_back(value):
    back = decode(json.loads(text(value)))
    assert type(back) is type(value)
    assert text(back) == text(value)


def test_sharing_and_the_order_of_a_set_make_no_difference():
    word = "".join(["ab", "c"])
    assert text((word, word)) == text(("abc", "".join(["a", "bc"])))
    assert text({"a": 1, "b": 2}) != text({"b": 2, "a": 1})
    assert text({0, 8, 16}) == text({16, 8, 0})
    assert text(collections.OrderedDict(a=1, b=2)) != text(collections.OrderedDict(b=2, a=1))


def test_a_field_that_equality_ignores_still_counts():
    @dataclasses.dataclass(frozen=True)
    class Config:
        stages: int = dataclasses.field(compare=False)

    cached = kernelcache.jit_cache(lambda config: bytes([config.stages]))
    assert [cached(Config(stages)) for stages in (1, 2, 1, 2)] == [b"\1", b"\2", b"\1", b"\2"]


def test_nesting_and_size_have_limits():
    nested = ()
    for _ in range(MAX_DEPTH - 1):
        nested = (nested,)
    assert text(nested)
    loop = []
    loop.append(loop)
    for value in ((nested,), loop):
        with pytest.raises(Unencodable, match="nested more than 32"):
            text(value)
    bomb = (0,)
    for _ in range(30):
        bomb = (bomb, bomb)
    with pytest.raises(Unencodable, match=f"more than {MAX_VALUES}"):
        text(bomb)
