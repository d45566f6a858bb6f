import json

import pytest

from tests.support import public_api

STORED = json.loads(public_api.SNAPSHOT.read_text())


def test_nothing_is_lost():
    assert public_api.broken(STORED, public_api.current()) == []


def test_nothing_is_public_by_accident():
    new = {name: found for name, found in public_api.current().items() if STORED.get(name, "absent") != found}
    assert new == {}, "Make these private, or promise them for good with: python -m tests.support.public_api"


@pytest.mark.parametrize(
    ("old", "new", "serves"),
    [
        ("x, axis=0", "x, axis=0, *, dtype=None", True),
        ("x, /, *, axis=0", "array, axis=0", True),
        ("x, y", "x, y=1, **options", True),
        ("x, *, a=1, b=2", "x, *, b=2, a=1", True),
        ("x, dtype=dtype('float32')", "x, dtype=None", True),
        ("x, dtype=dtype('int32')", "x, dtype=None", False),
        ("x, axis=0", "x, dim=0", False),
        ("x, axis=0", "x, axis=-1", False),
        ("x, axis=0", "x, axis", False),
        ("x, axis=0", "x, *, axis=0", False),
        ("x, axis=0", "x, axis=0, /", False),
        ("x, a=1, b=1", "x, b=1, a=1", False),
        ("x", "x, *, key", False),
        ("x, *rest", "x, y=1, *rest", False),
        ("x, **options", "x", False),
    ],
)
def test_what_counts_as_a_break(old, new, serves):
    assert public_api.serves(new.split(", "), old.split(", ")) == serves
