"""Arrays of more than 2**31 elements, where a 32-bit count, offset or index would wrap."""

import numpy as np
import pytest

import treadle as td
from treadle.runtime.platform.resources import usable_memory

SIZE = 2**31 + 1003
PLACES = np.array([0, 2**31 - 1, 2**31, SIZE - 1])

pytestmark = pytest.mark.skipif(usable_memory() < 12 << 30, reason="needs 12 GiB of memory")


@pytest.fixture(autouse=True)
def give_the_memory_back():
    yield
    td.clear_cache()


def pattern():
    """Element `i` is `i % 251`. It is fused into whatever reads it."""
    return (td.arange(SIZE, dtype=td.int64) % 251).astype(td.uint8)


def total_below(count):
    periods, rest = divmod(count, 251)
    return periods * sum(range(251)) + sum(range(rest))


@pytest.mark.slow
def test_a_stored_array(mode):
    x = pattern()
    td.eval(x)
    assert np.asarray(x)[PLACES].tolist() == (PLACES % 251).tolist()

    @mode
    def read(x, places):
        rows = x[: 3 * (SIZE // 3)].reshape(3, -1)
        last = x[td.ds(places[-1] - 1, 2)]
        return x.sum(dtype=td.int64), rows.sum(1, dtype=td.int64), x[places], x[::-1][places], x[:: 2**30], last

    total, rows, picked, flipped, strided, last = (y.tolist() for y in read(x, td.asarray(PLACES)))
    assert total == total_below(SIZE)
    assert rows == np.diff([total_below(row * (SIZE // 3)) for row in range(4)]).tolist()
    assert (picked, flipped) == ((PLACES % 251).tolist(), ((SIZE - 1 - PLACES) % 251).tolist())
    assert (strided, last) == ([n * 2**30 % 251 for n in range(3)], [(SIZE - 2) % 251, (SIZE - 1) % 251])
    with pytest.raises(IndexError, match=str(SIZE)):
        x[td.asarray(np.array(SIZE))].item()


def test_writing_and_finding_the_last_elements():
    ref = td.Ref(td.zeros(SIZE, td.int8))
    ref[SIZE - 2] = 7
    ref[td.asarray(PLACES[2:3])] = 3
    td.eval(ref)
    assert np.asarray(ref[...])[[2**31 - 1, 2**31, SIZE - 2]].tolist() == [0, 3, 7]
    assert (ref.argmax().item(), td.count_nonzero(ref[...] == 0).item()) == (SIZE - 2, SIZE - 2)


def test_counts_that_are_never_stored():
    assert td.ones(SIZE).mean().item() == pytest.approx(1, rel=1e-6)
    assert td.ones((2**16 + 1, 2**15 + 1), td.bool).sum().item() == (2**16 + 1) * (2**15 + 1)
    assert td.arange(SIZE, dtype=td.int64)[-1].item() == SIZE - 1
    with pytest.raises(OverflowError, match="does not fit in int32"):
        td.arange(SIZE)
