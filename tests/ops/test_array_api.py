"""The array API standard, 2024.12, against its reference implementation, array_api_strict."""

import inspect
import itertools
import math
import operator
import os

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.extra.array_api import make_strategies_namespace

import treadle as td
from tests.support.helpers import same

INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
FLOATS = ["float32", "float64"]
INEXACT = [*FLOATS, "complex64", "complex128"]
REAL, NUMERIC = INTEGERS + FLOATS, INTEGERS + INEXACT
DTYPES = ["bool", *NUMERIC]

NOT_IN_THE_STANDARD = ("strict", "Strict", "Device", "__version__")
NAMES = [name for name in strict.__all__ if not any(part in name for part in NOT_IN_THE_STANDARD)]
FUNCTIONS = [name for name in NAMES if inspect.isfunction(getattr(strict, name))]
ELEMENTWISE = [name for name in FUNCTIONS if "elementwise" in getattr(strict, name).__module__ and name != "clip"]
MEMBERS = [
    name
    for name, member in vars(type(strict.ones(1))).items()
    if (name.endswith("__") or name[0] != "_") and (callable(member) or isinstance(member, property))
    if name not in ("__buffer__", "__release_buffer__", "__new__")
]

#: For a longer search, set the variable.
examples = settings(
    max_examples=int(os.environ.get("ARRAY_API_EXAMPLES", 8)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True, scope="module")
def version():
    with strict.ArrayAPIStrictFlags(api_version="2024.12"), np.errstate(all="ignore"):
        yield


def assert_accepts_the_same_calls(ours, theirs):
    own = inspect.signature(ours).parameters
    for position, parameter in enumerate(inspect.signature(theirs).parameters.values()):
        if parameter.kind is parameter.KEYWORD_ONLY:
            found = own[parameter.name]
            assert found.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        else:
            found = list(own.values())[position]
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                assert (found.name, found.kind) == (parameter.name, parameter.kind)
            assert (found.kind is found.VAR_POSITIONAL) == (parameter.kind is parameter.VAR_POSITIONAL)
        if isinstance(parameter.default, int | float | str | None):
            assert found.default == parameter.default


def test_every_name_and_signature():
    assert len(FUNCTIONS) > 130
    assert [name for name in NAMES if not hasattr(td, name)] == []
    for name in FUNCTIONS:
        assert_accepts_the_same_calls(getattr(td, name), getattr(strict, name))


@pytest.mark.parametrize("make", [td.asarray, td.Ref])
def test_every_member_of_an_array(make):
    ours, theirs = make(td.ones((1, 1))), strict.ones((1, 1))
    assert [name for name in MEMBERS if not hasattr(ours, name)] == []
    for name in ("__array_namespace__", "__dlpack__", "__dlpack_device__", "to_device"):
        own, expected = (inspect.signature(getattr(x, name)).parameters for x in (ours, theirs))
        assert list(own) == list(expected)
    assert ours.__array_namespace__() is ours.__array_namespace__(api_version=td.__array_api_version__) is td
    assert (complex(ours), ours.to_device(td.cpu).tolist()) == (1, [[1]])
    with pytest.raises(ValueError, match=r"2024\.12"):
        ours.__array_namespace__(api_version="2020.10")


def test_inspection():
    ours, theirs = td.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == theirs.capabilities()
    assert ours.devices() == [ours.default_device()] == [td.ones(1, device=td.cpu).device]
    made = [td.asarray(0.0), td.asarray(0j), td.asarray(0), td.argmax(td.ones(1))]
    assert ours.default_dtypes(device=td.cpu) == dict(zip(theirs.default_dtypes(), [x.dtype for x in made]))
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "complex floating", "numeric"]
    for kind in (None, *kinds, ("bool", "real floating")):
        assert ours.dtypes(kind=kind) == {name: getattr(td, name) for name in theirs.dtypes(kind=kind)}
    assert td.isdtype(td.bfloat16, (td.int8, "real floating"))
    assert td.ones((1,) * ours.capabilities()["max dimensions"]).sum().item() == 1


def test_limits():
    for name in NUMERIC:
        function, fields = ("iinfo", []) if name in INTEGERS else ("finfo", ["eps", "smallest_normal"])
        ours, theirs = (getattr(xp, function)(getattr(xp, name)) for xp in (td, strict))
        for field in ("bits", "min", "max", *fields):
            assert repr(getattr(ours, field)) == repr(getattr(theirs, field))
        assert getattr(strict, ours.dtype.name) == theirs.dtype
    assert td.finfo(td.ones(1, td.bfloat16)).eps == 2**-7


def test_promotion_of_every_pair():
    checked = 0
    for first, second in itertools.product(DTYPES, [*DTYPES, True, 1, 1.0, 1j]):
        (x, y), theirs = (
            [xp.ones(1, dtype=getattr(xp, a)) if isinstance(a, str) else a for a in (first, second)]
            for xp in (td, strict)
        )
        try:
            expected = np.asarray(strict.where(strict.asarray(True), *theirs)).dtype
        except TypeError:
            continue  # the standard leaves it open
        results = [x * y, y * x, td.multiply(y, x), td.where(True, x, y)]
        assert {td.result_type(x.dtype, y), *(z.dtype for z in results)} == {expected}
        if isinstance(second, str):
            assert td.can_cast(x, y.dtype) is strict.can_cast(theirs[0], theirs[1].dtype)
        checked += 1
    assert checked > 90
    assert not td.can_cast(td.int64, td.float32)


def assert_agree(ours, theirs, *, exact=True, dtype=None):
    if isinstance(theirs, tuple | list):
        assert (isinstance(ours, list), len(ours)) == (isinstance(theirs, list), len(theirs))
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
        for pair in zip(ours, theirs):
            assert_agree(*pair, exact=exact)
        return
    assert isinstance(ours, td.Array)
    expected = np.asarray(theirs) if dtype is None else np.asarray(theirs).astype(dtype)
    if exact or expected.dtype.kind not in "fc":
        same(ours, expected)
    else:
        tolerance = 16 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(np.asarray(ours), expected, tolerance, tolerance, strict=True)


def shapes(least_rank=0, least_size=0, most_rank=3):
    return hnp.array_shapes(min_dims=least_rank, max_dims=most_rank, min_side=least_size, max_side=4)


@st.composite
def arrays(draw, dtypes=DTYPES, shape=None, *, special=True):
    """Few distinct values, so that there are ties and zeros, and arithmetic on them is nearly exact."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = shape if isinstance(shape, tuple) else draw(shapes() if shape is None else shape)
    values = [0, 1, 2, 3] + [-1, -2] * (dtype.kind != "u")
    if dtype.kind in "fc":
        values += [0.5, -0.0] + [np.nan, np.inf, -np.inf] * special + [1j, 2 - 0.5j] * (dtype.kind == "c")
    elif dtype.kind != "b" and special:
        values += [np.iinfo(dtype).min, np.iinfo(dtype).max]
    size = math.prod(shape)
    return np.array(draw(st.lists(st.sampled_from(values), min_size=size, max_size=size)), dtype).reshape(shape)


def axis_of(x, extra=0):
    return st.integers(-x.ndim - extra, x.ndim + extra - 1)


def axes_of(x):
    return st.none() | hnp.valid_tuple_axes(x.ndim) | (axis_of(x) if x.ndim else st.none())


def beside(draw, x, shape, **options):
    return draw(arrays([x.dtype.name], shape, **options))


def resized(x, axis, size):
    return tuple(size if a == axis % x.ndim else n for a, n in enumerate(x.shape))


def reduction(dtypes, least_size=0, special=True):
    def arguments(draw):
        x = draw(arrays(dtypes, shapes(0, least_size), special=special))
        return (x,), {"axis": draw(axes_of(x)), "keepdims": draw(st.booleans())}

    return arguments


def along_an_axis(dtypes, least_size=0, special=True, **options):
    def arguments(draw):
        x = draw(arrays(dtypes, shapes(1, least_size), special=special))
        return (x,), {"axis": draw(axis_of(x))} | {name: draw(option) for name, option in options.items()}

    return arguments


def alone(dtypes=DTYPES, least_rank=0, **options):
    return lambda draw: ((draw(arrays(dtypes, shapes(least_rank))),), {k: draw(v) for k, v in options.items()})


def with_argument(argument, least_rank=0, **options):
    def arguments(draw):
        x = draw(arrays(shape=shapes(least_rank)))
        return (x, draw(argument(x))), {name: draw(option(x)) for name, option in options.items()}

    return arguments


def broadcastable(draw, dtypes, count, **options):
    dtype = draw(st.sampled_from(dtypes))
    found = draw(hnp.mutually_broadcastable_shapes(num_shapes=count, min_side=0, max_side=3, max_dims=3))
    return [draw(arrays([dtype], shape, **options)) for shape in found.input_shapes]


def concat(draw):
    x = draw(arrays(shape=shapes(1)))
    axis = draw(st.none() | axis_of(x))
    return ([x, beside(draw, x, resized(x, axis or 0, draw(st.integers(0, 3))))],), {"axis": axis}


def stack(draw):
    x = draw(arrays())
    return ([x, beside(draw, x, x.shape)],), {"axis": draw(axis_of(x, 1))}


def squeeze(draw):
    x = draw(arrays())
    axis = draw(axis_of(x, 1))
    return (np.expand_dims(x, axis), axis), {}


def moveaxis(draw):
    x = draw(arrays())
    count = draw(st.integers(0, x.ndim))
    return (x, *(tuple(draw(st.permutations(range(-x.ndim, 0)))[:count]) for _ in "ab")), {}


def roll(draw):
    x = draw(arrays())
    axis, shift = draw(axes_of(x).filter(lambda axis: axis != ())), st.integers(-9, 9)
    return (x, draw(shift | st.tuples(*[shift] * len(axis)) if isinstance(axis, tuple) else shift)), {"axis": axis}


def repeat(draw):
    x = draw(arrays())
    axis = draw(st.none() | axis_of(x)) if x.ndim else None
    shape = draw(st.sampled_from([(1,), (x.size if axis is None else x.shape[axis],)]))
    counts = hnp.arrays(st.sampled_from(INTEGERS), shape, elements=st.integers(0, 3))
    return (x, draw(st.integers(0, 3) | counts)), {"axis": axis}


def diff(draw):
    x = draw(arrays(NUMERIC, shapes(1)))
    axis = draw(axis_of(x))
    ends = {end: beside(draw, x, resized(x, axis, 2)) for end in ("prepend", "append") if draw(st.booleans())}
    return (x,), {"axis": axis, "n": draw(st.integers(1, 3)), **ends}


def positions(draw, size, shape):
    return draw(hnp.arrays(np.int64, shape, elements=st.integers(-size, size - 1)))


def take(draw):
    x = draw(arrays(shape=shapes(1, 1)))
    axis = draw(axis_of(x))
    return (x, positions(draw, x.shape[axis], draw(shapes(1, 0, 1)))), {"axis": axis}


def take_along_axis(draw):
    x = draw(arrays(shape=shapes(1, 1)))
    axis = draw(axis_of(x))
    return (x, positions(draw, x.shape[axis], resized(x, axis, draw(st.integers(0, 3))))), {"axis": axis}


def searchsorted(draw):
    x = draw(arrays(REAL, shapes(1, 0, 1)))
    options = {"side": draw(st.sampled_from(["left", "right"])), "sorter": np.argsort(x)}
    return (x, beside(draw, x, shapes(1))), options


def product(signature):
    def arguments(draw):
        dtype = draw(st.sampled_from(NUMERIC))
        found = draw(hnp.mutually_broadcastable_shapes(signature=signature, min_side=0, max_side=3, max_dims=2))
        return [draw(arrays([dtype], shape, special=False)) for shape in found.input_shapes], {}

    return arguments


def tensordot(draw):
    x = draw(arrays(NUMERIC, special=False))
    axes = draw(st.permutations(range(x.ndim)))[: draw(st.integers(0, x.ndim))]
    y = beside(draw, x, (*draw(shapes(0, 0, 1)), *(x.shape[axis] for axis in axes)), special=False)
    return (x, y), {"axes": (tuple(axes), tuple(range(-len(axes), 0)))}


def meshgrid(draw):
    x = draw(arrays(NUMERIC, shapes(1, 0, 1)))
    others = [beside(draw, x, shapes(1, 0, 1)) for _ in range(draw(st.integers(0, 2)))]
    return (x, *others), {"indexing": draw(st.sampled_from(["xy", "ij"]))}


def arange(draw):
    dtype = np.dtype(draw(st.sampled_from(REAL)))
    if dtype.kind == "f":
        return [draw(st.integers(-9, 9).filter(bool)) / 4 for _ in "abc"], {"dtype": dtype}
    ends = st.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2)
    start, count, step = draw(ends), draw(st.integers(0, 5)), draw(st.integers(1, 9))
    return (start, start + count * step, step), {"dtype": dtype}


def linspace(draw):
    x = draw(arrays(INEXACT, (2,), special=False))
    return (*x.tolist(), draw(st.integers(0, 7))), {"dtype": x.dtype, "endpoint": draw(st.booleans())}


def full(draw):
    x = draw(arrays(shape=()))
    return (draw(shapes()), x.item()), {"dtype": x.dtype}


DTYPE, FLAG, OFFSET = st.sampled_from(DTYPES).map(np.dtype), st.booleans(), st.integers(-5, 5)

#: For each function, how to draw its arguments.
CALLS = {
    **dict.fromkeys(["zeros", "ones"], lambda draw: ((draw(shapes()),), {"dtype": draw(DTYPE)})),
    **dict.fromkeys(["zeros_like", "ones_like"], alone(dtype=st.none() | DTYPE)),
    **dict.fromkeys(["tril", "triu"], alone(least_rank=2, k=OFFSET)),
    **dict.fromkeys(["all", "any", "count_nonzero", "sum"], reduction(NUMERIC)),
    **dict.fromkeys(["max", "min"], reduction(REAL, 1)),
    **dict.fromkeys(["var", "std"], reduction(FLOATS, 1)),
    **dict.fromkeys(["argmax", "argmin"], along_an_axis(REAL, 1, keepdims=FLAG)),
    **dict.fromkeys(["sort", "argsort"], along_an_axis(REAL, descending=FLAG)),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], along_an_axis(NUMERIC, 0, False, include_initial=FLAG)),
    **dict.fromkeys(["unique_all", "unique_counts"], alone(["bool", *REAL])),
    "unique_inverse": lambda draw: ((draw(arrays(REAL, special=False)),), {}),  # NaNs may come in any order
    **{f.__name__: f for f in (concat, stack, squeeze, moveaxis, roll, repeat, diff, take, take_along_axis)},
    **{f.__name__: f for f in (searchsorted, tensordot, meshgrid, arange, linspace, full)},
    "asarray": alone(copy=st.none() | FLAG),
    "astype": lambda draw: ((abs(draw(arrays(REAL, special=False))), draw(DTYPE)), {"copy": draw(FLAG)}),
    "eye": lambda draw: (draw(shapes(1, 0, 2)), {"k": draw(OFFSET), "dtype": draw(DTYPE)}),
    "full_like": with_argument(lambda x: arrays([x.dtype.name], ()).map(np.ndarray.item)),
    "prod": reduction(NUMERIC, special=False),
    "mean": reduction(INEXACT, 1, special=False),
    "nonzero": alone(least_rank=1),
    "matrix_transpose": alone(least_rank=2),
    "flip": lambda draw: ((x := draw(arrays()),), {"axis": draw(axes_of(x))}),
    "unstack": along_an_axis(DTYPES),
    "expand_dims": with_argument(lambda x: axis_of(x, 1)),
    "permute_dims": with_argument(lambda x: st.permutations(range(x.ndim)).map(tuple)),
    "reshape": with_argument(lambda x: st.permutations((*x.shape, -1 if x.size else 1)).map(tuple)),
    "tile": with_argument(lambda x: shapes()),
    "broadcast_to": with_argument(lambda x: shapes(0, 0, 1).map(lambda leading: leading + x.shape)),
    "broadcast_arrays": lambda draw: (broadcastable(draw, DTYPES, 3), {}),
    "where": lambda draw: ([x if n else x != 0 for n, x in enumerate(broadcastable(draw, DTYPES, 3))], {}),
    "clip": lambda draw: ([x := draw(arrays(REAL)), *np.sort(beside(draw, x, (2,))).reshape(2, 1)], {}),
    "matmul": product("(m?,k),(k,n?)->(m?,n?)"),
    "vecdot": product("(k),(k)->()"),
}
ROUNDED = ("linspace", "sum", "prod", "mean", "var", "std", "cumulative_prod")
TOTALS = ("sum", "prod", "cumulative_sum", "cumulative_prod")


def converted(xp, value):
    if isinstance(value, np.dtype):
        return getattr(xp, value.name)
    if isinstance(value, list):
        return [converted(xp, item) for item in value]
    return xp.asarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


@pytest.mark.parametrize("name", CALLS)
@examples
@given(st.data())
def test_functions(name, data):
    args, options = CALLS[name](data.draw)
    ours, theirs = (
        getattr(xp, name)(*converted(xp, list(args)), **{key: converted(xp, x) for key, x in options.items()})
        for xp in (td, strict)
    )
    # The default integer is int32 here, and int64 there.
    is_short_total = name in TOTALS and args[0].dtype.kind in "iu" and args[0].itemsize < 8
    assert_agree(ours, theirs, exact=name not in ROUNDED, dtype=f"{args[0].dtype.kind}4" if is_short_total else None)


@st.composite
def indices(draw, x):
    kind = draw(st.sampled_from(["basic", "mask", "arrays"]))
    if kind == "mask":
        return draw(arrays(["bool"], x.shape[: draw(st.integers(0, x.ndim))]))
    if kind == "basic" or not x.size or not x.ndim:
        return draw(hnp.basic_indices(x.shape, allow_newaxis=True))
    return draw(hnp.integer_array_indices(x.shape, result_shape=shapes(0, 0, 2)))


@settings(examples, max_examples=5 * examples.max_examples)
@given(st.data())
def test_indexing(data):
    x = data.draw(arrays())
    index = data.draw(indices(x))
    ours, own_index = td.asarray(x), tuple(converted(td, list(index if isinstance(index, tuple) else [index])))
    own_index = own_index if isinstance(index, tuple) else own_index[0]
    assert_agree(ours[own_index], x[index])
    value = beside(data.draw, x, data.draw(st.sampled_from([(), x[index].shape])))
    ours[own_index] = value.item() if not value.ndim and data.draw(FLAG) else td.asarray(value)
    x[index] = value
    assert_agree(ours, x)


SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 2.5]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_special_values(name):
    """Values, and the signs of zeros, on a grid that includes each special case of the standard."""
    function, count = getattr(strict, name), len(inspect.signature(getattr(strict, name)).parameters)
    for dtype in ("bool",) if "logical" in name else ("int16",) if "bitwise" in name else FLOATS:
        values = np.array(SPECIAL if dtype in FLOATS else [0, 1, 5, 17], dtype)
        xs = np.meshgrid(*[values + 0j if name == "imag" else values] * count)
        ours, theirs = getattr(td, name)(*xs), np.asarray(function(*map(strict.asarray, xs)))
        if name == "floor_divide":  # where array_api_strict follows NumPy, and not the standard
            theirs = np.where(np.isinf(xs).any(0), np.asarray(strict.divide(*map(strict.asarray, xs))), theirs)
        assert_agree(ours, theirs, exact=False)
        if name not in ("maximum", "minimum", "sign"):  # which may give either zero
            same(np.signbit(ours.numpy()[theirs == 0]), np.signbit(theirs[theirs == 0]))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    ("name", "cases", "expected"),
    [
        ("sign", [(0.0, -0.0), (-0.0, 0.0), (-0.0, -0.0)], [(0.0, 0.0)] * 3),
        ("expm1", [(-0.0, 0.0), (0.0, 0.0), (-0.0, -0.0)], [(0.0, 0.0), (0.0, 0.0), (0.0, -0.0)]),
        ("tanh", [(np.inf, 2), (np.inf, -2), (-np.inf, 2)], [(1, 0.0), (1, -0.0), (-1, 0.0)]),
        ("tan", [(2, np.inf), (-2, np.inf), (2, -np.inf)], [(0.0, 1), (-0.0, 1), (0.0, -1)]),
    ],
)
def test_complex_zeros_where_numpy_departs_from_the_standard(mode, dtype, name, cases, expected):
    found = mode(getattr(td, name))(np.array([complex(*parts) for parts in cases], dtype))
    assert repr(found.tolist()) == repr([complex(*parts) for parts in expected])


@pytest.mark.parametrize(
    ("value", "nearest"), [(1 + 2**-8 + 2**-40, 1 + 2**-7), (-(2**24 + 2**16 + 1), -(2**24 + 2**17))]
)
def test_numbers_are_rounded_to_bfloat16_once(mode, value, nearest):
    """The nearest float32 is halfway between two bfloat16s."""

    def conversions(zero, number, array):
        made = [td.asarray(x, td.bfloat16) for x in (value, [value], np.array([value]), number, array)]
        return [*made, td.full(1, value, td.bfloat16), zero + value, zero + number]

    found = mode(conversions)(td.zeros(1, td.bfloat16), value, td.asarray(np.array([value])))
    assert [x.item() for x in found] == [nearest] * 8


def test_special_cases_of_reductions(mode):
    def results(nothing, with_nan):
        of_nothing = [f(nothing) for f in (td.sum, td.prod, td.all, td.any, td.mean, td.var, td.std)]
        of_nan = [f(with_nan) for f in (td.sum, td.prod, td.max, td.min, td.mean, td.var, td.std)]
        return [*of_nothing, *of_nan, td.var(td.arange(2.0), correction=2), td.std(td.arange(2.0), correction=2.5)]

    found = mode(results)(td.zeros(0), td.asarray([1, np.nan, 0]))
    np.testing.assert_array_equal([x.item() for x in found], [0, 1, 1, 0] + [np.nan] * 12)
    assert str(td.mean(td.asarray([complex(np.nan, 1), 3j])).item()) == "(nan+2j)"
    assert str(td.mean(td.zeros(0, td.complex64)).item()) == "(nan+nanj)"


def test_complex_reductions_and_sets():
    z = np.array([[1 + 2j, -1j, 1 + 2j], [1 - 2j, 0, 3]], np.complex64)
    for name in ("var", "std", "unique_all"):
        assert_agree(getattr(td, name)(z), getattr(np, name)(z), exact=False)
    assert td.unique_values(td.asarray([complex(1, np.nan)] * 2)).shape == (2,)
    for name in ("max", "argmin", "median"):
        with pytest.raises(TypeError, match=f"{name} needs values that have an order"):
            getattr(td, name)(z[:1, :1])


def test_creation_at_the_limits():
    same(td.arange(2**64 - 1, 2**64 - 6, -2, dtype=td.uint64), np.array([2**64 - n for n in (1, 3, 5)], np.uint64))
    same(td.arange(-(2**63), 2**63 - 1, 2**63, dtype=td.int64), np.array([-(2**63), 0]))
    same(td.arange(0, 2**70, 2**69, dtype=td.float64), np.array([0, 2.0**69]))
    same(td.arange(1e308, -1e308, dtype=td.float64), np.zeros(0))
    same(td.linspace(-1e308, 1e308, 3, dtype=td.float64), np.array([-1e308, 0, 1e308]))
    same(td.eye(2, k=-(2**70)), np.zeros((2, 2), np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_repeat_by_counts_takes_every_dtype(dtype):
    x, counts = np.array([1, 0, 1], dtype), np.array([2, 1, 0])
    same(td.repeat(x, td.asarray(counts)), np.repeat(x, counts))
    same(td.repeat(x, counts, size=5), np.pad(np.repeat(x, counts), (0, 2)))


def test_in_place_operators_rebind():
    for name in "add sub mul floordiv mod pow and or xor lshift rshift matmul".split():
        x, y = np.array([[5, 2], [1, 3]], np.int16), np.array([[1, 2], [2, 1]], np.int8)
        before = td.asarray(x)
        same(getattr(operator, f"i{name}")(before, td.asarray(y)), getattr(operator, f"__{name}__")(x, y))
        same(before, x)


@examples
@given(st.data())
def test_hypothesis_can_draw_arrays(data):
    strategies = make_strategies_namespace(td)
    dtype, shape = data.draw(strategies.scalar_dtypes()), data.draw(shapes())
    x = data.draw(strategies.arrays(dtype, shape))
    assert (strategies.api_version, type(x), x.dtype, x.shape) == ("2024.12", td.Array, dtype, shape)
