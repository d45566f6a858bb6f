import collections
import copy
import dataclasses
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

import treadle as td
from tests.support.helpers import normal, same

ITEMS = [
    1,
    -1,
    slice(None),
    slice(3, 0, -2),
    None,
    ...,
    [0, 2],
    np.array([[1], [-3]]),
    np.array([True, False, True]),
]


def test_every_short_index_matches_numpy():
    x = normal(3, 3, 3)
    array = td.asarray(x)
    for index in itertools.chain(*(itertools.product(ITEMS, repeat=n) for n in (1, 2, 3))):
        if sum(item is ... for item in index) > 1:
            continue
        same(array[index], x[index])
        value, expected = normal(*x[index].shape), x.copy()
        expected[index] = value
        same(array.at[index].set(value), expected)


def test_dynamic_slices(mode):
    x = normal(6, 5)
    same(mode(lambda x, i: x[td.ds(i, 2), ::2])(td.asarray(x), td.asarray(4)), x[4:, ::2])
    with pytest.raises(IndexError, match=r"ds\(5, 2\) is out of range for axis 0, of size 6"):
        mode(lambda x, i: x[td.ds(i, 2)])(td.asarray(x), td.asarray(5)).tolist()


def test_masks_work_under_grad():
    assert td.grad(lambda x: (x[x > 0] ** 2).sum())(td.asarray([1.0, -2, 3])).tolist() == [2, 0, 6]


def test_arrays_are_values():
    x = td.asarray([1, 2, 3])
    same_object, view, snapshot, twin = x, x[:2], np.asarray(x), copy.copy(x)
    x[0] = 9
    x.numpy()[1] = 7
    x += 1
    assert [y.tolist() for y in (x, same_object, view, snapshot, twin)] == [
        [10, 3, 4], [9, 2, 3], [1, 2], [1, 2, 3], [1, 2, 3]
    ]  # fmt: skip
    with pytest.raises(ValueError, match="read-only"):
        snapshot[0] = 5


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (td.int64, td.float16, td.float16),
        (td.uint8, td.int8, td.int16),
        (td.uint32, td.int32, td.int64),
        (td.float16, td.bfloat16, td.float32),
        (td.bool, td.uint8, td.uint8),
        (td.float32, td.float64, td.float64),
        (td.int8, 3, td.int8),
        (td.int8, 0.5, td.float32),
        (td.bool, 2, td.int32),
        (td.float16, np.float64(2), td.float16),
        (td.float16, np.float32(2), td.float32),
    ],
)
def test_promotion(first, second, expected, mode):
    x, y = td.ones(2, first), td.ones(2, second) if isinstance(second, np.dtype) else second
    assert mode(lambda x, y: x * y)(x, y).dtype == (y * x).dtype == td.result_type(x, y) == expected


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_as_numpy_does(narrow):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(narrow)
        same(td.astype(every, td.float32), every.astype(np.float32))
        singles = np.arange(0, 2**32, 2**12, dtype=np.uint32).view(np.float32)
        # Some versions of ml_dtypes round a double twice. A single just past the same value must round alike.
        just_past = np.where(np.isfinite(singles), (singles.view(np.uint32) | 1).view(np.float32), singles)
        for wide, alike in ((singles, singles), (singles.astype(np.float64) * (1 + 2.0**-40), just_past)):
            same(td.asarray(wide).astype(narrow).numpy().astype(np.float32), alike.astype(narrow).astype(np.float32))


def test_floats_saturate_on_the_way_to_integers():
    x = td.asarray([np.nan, -np.inf, -300.5, -1.9, 1.9, 300.5, np.inf])
    assert x.astype(td.int8).tolist() == [0, -128, -128, -1, 1, 127, 127]
    assert x.astype(td.uint64).tolist() == [0, 0, 0, 0, 1, 300, 2**64 - 1]


def test_python_protocols():
    x = td.asarray([[1.5, 2.0]])
    assert repr(x) == "Array([[1.5, 2. ]], dtype=float32)"
    assert (len(x), f"{x[0, 0]:.2f}", int(x[0, 1]), "abc"[td.asarray(1)], 2 in x) == (1, "1.50", 2, "b", True)
    assert [row.shape for row in x] == [(2,)]
    assert np.sum(x).item() == 3.5
    assert repr(pickle.loads(pickle.dumps([x, td.Ref(x)]))) == repr([x, td.Ref(x)])


def test_trees():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        left: object
        right: object

    class Box:
        def __init__(self, item):
            self.item = item

    td.tree.register(Box, lambda box: ([box.item], None), lambda _, children: Box(*children))
    point = collections.namedtuple("point", "x y")
    tree = {"b": [1, None, point(2, Pair(3, (4,)))], "a": 0}
    assert td.tree.leaves([tree, Box(5)]) == [0, 1, 2, 3, 4, 5]
    doubled = td.tree.map(lambda x, y: x + y, tree, tree)
    assert doubled == {"b": [2, None, point(4, Pair(6, (8,)))], "a": 0}
    assert list(doubled) == ["b", "a"]
    with pytest.raises(ValueError, match="one structure"):
        td.tree.map(max, [1], (1,))


@pytest.mark.parametrize(
    "pair",
    [
        (np.array([2**24 + 1], np.int32), np.array([2**24], np.float32)),
        (np.array([2**64 - 1], np.uint64), np.array([-1], np.int64)),
        (np.array([7], np.uint64), np.array([7], np.int8)),
        (np.int8(44), 300),
    ],
)
def test_array_equal_compares_integers_exactly(pair):
    assert td.array_equal(*pair).item() == np.array_equal(*pair)


def test_what_is_no_number_is_in_no_array():
    assert [value in td.arange(3) for value in (2, 3, None)] == [value in np.arange(3) for value in (2, 3, None)]


@pytest.mark.parametrize(
    ("dtype", "value", "most"), [("uint8", 255, 16_843_009), ("int16", -32768, 65_535), ("uint16", 65535, 65_537)]
)
def test_sums_of_short_integers_never_wrap(dtype, value, most):
    total = td.jit(td.sum, dynamic=True)
    for count, bits in ((most, 32), (most + 2, 64)):
        x = td.full(count, value, dtype)
        for found in (x.sum(), total(x), x.cumsum()[-1], td.bincount(td.zeros(count, td.int32), x)[0]):
            assert (found.item(), 8 * found.itemsize) == (count * value, bits)
