"""The algebra of sizes, against Python's ints."""

import itertools
import random

import pytest

import treadle as td
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.shapes.sizes import at_most, larger, resolve, same, smaller


def random_expression(rng, depth):
    """A function of two sizes, which may be ints."""
    if depth == 0:
        constant = rng.randint(-3, 6)
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: n, lambda n, m: constant])
    first, second, k = (
        random_expression(rng, depth - 1),
        random_expression(rng, rng.randrange(depth)),
        rng.randint(2, 4),
    )
    combine = rng.choice(
        [
            *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: k * a - b, smaller, larger),
            *(lambda a, b: (a + b) // k, lambda a, b: a // -k, lambda a, b: a % k, lambda a, b: a // 2 + (a + 1) // 2),
        ]
    )
    return lambda n, m: combine(first(n, m), second(n, m))


@pytest.mark.parametrize("seed", range(8))
def test_normal_forms_proofs_and_guards_agree_with_ints(seed):
    rng = random.Random(seed)
    for _ in range(60):
        shape_env, low = ShapeEnv(), rng.randrange(3)
        example = rng.randint(2, 8), rng.randint(1, 8)
        n, m = shape_env.named("n", example[0], low), shape_env.named("m", example[1])
        first, second = random_expression(rng, 3), random_expression(rng, 2)
        a, b = first(n, m), second(n, m)
        points = list(itertools.product(range(low, 11), range(1, 11)))
        assert [resolve(a, dict(zip("nm", point))) for point in points] == [first(*point) for point in points]
        if at_most(a, b):
            assert all(first(*point) <= second(*point) for point in points)

        # Wherever the guards hold, so do the answers, and all that is proved from them.
        third = random_expression(rng, 2)

        def answers(n, m, first=first, second=second, third=third, example=example):
            gap = first(*example) - third(*example)
            return first(n, m) <= second(n, m), third(n, m) > 1, first(n, m) == third(n, m) + gap

        expected = answers(n, m)
        assert expected == answers(*example)
        assert isinstance(shape_env.match([(n, m)], [example]), dict)
        for point in points:
            if isinstance(values := shape_env.match([(n, m)], [point]), dict):
                assert answers(*point) == expected
                assert resolve(a, values) == first(*point)


def test_quotients_have_a_normal_form():
    n = ShapeEnv().named("n", 100)
    assert same(((n - 2) // 2 + 1) // 2 // 2, n // 8)
    assert same(-(-n // 4), (n + 3) // 4)
    assert same((6 * n + 3) // 4, n + (n + 1) // 2)
    assert n // 3 + (n + 1) // 3 + (n + 2) // 3 == n
    assert n.shape_env.guards() == []


def test_minima_and_maxima():
    shape_env = ShapeEnv()
    n, m = shape_env.named("n", 3), shape_env.named("m", 5)
    least, most = n.at_most(m), n.at_least(m)
    assert (str(least), str(larger(n - 2, 0))) == ("min(n, m)", "max(n, 2) - 2")
    assert same(least, smaller(m, n)) and same(smaller(n, 1), 1) and same(larger(n + m, m), n + m)
    for low, high in [(1, least), (least, n), (m, most), (least * least, n * m), (n + m, least + most)]:
        assert at_most(low, high)
    assert not at_most(n, least)
    assert least == n
    assert [guard.text for guard in shape_env.conditions()] == ["n >= 1", "m >= 1", "m - n >= 0"]
    assert same(least, n)


def test_a_declared_range():
    shape_env = ShapeEnv()
    past, batch = shape_env.named("past", 4, low=0, high=9), shape_env.named("batch", 2)
    assert at_most(past, 9) and at_most(0, past) and not at_most(1, past)
    assert [guard.text for guard in shape_env.conditions()] == ["past >= 0", "batch >= 1", "9 - past >= 0"]
    shape_env.assume_nonempty([past * batch, (past + batch) // 3])
    for values, names in [((2, 1), set()), ((0, 3), {"past"}), ((1, 1), {"past", "batch"})]:
        assert shape_env.names_to_fix(dict(zip(["past", "batch"], values))) == names
    with pytest.raises(td.ShapeError, match="cannot range from 2 to 5 with the example 7"):
        shape_env.named("other", 7, 2, 5)


@pytest.mark.parametrize("divisor", range(2, 7))
def test_a_quotient_is_the_same_whenever_its_names_were_solved_for(divisor):
    shape_env = ShapeEnv()
    n, m = shape_env.named("n", 50), shape_env.named("m", 7)
    early = [(n - m + offset) // divisor for offset in range(divisor)]
    int(n)
    shape_env.is_live = False
    late = [(n - m + offset) // divisor for offset in range(divisor)]
    for (i, first), (j, second) in itertools.product(enumerate(early), enumerate(late)):
        assert (first * m == second * m) == (i == j)
