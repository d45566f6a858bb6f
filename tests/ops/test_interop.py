"""Arrays among other libraries: DLPack, shared memory, pickle and copy, matplotlib, SciPy and einops."""

import array
import copy
import ctypes
import gc
import itertools
import pickle
import weakref

import einops.array_api
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import treadle as td
from tests.support.helpers import close, normal, same

STANDARD = list(td.__array_namespace_info__().dtypes().values())
SHAPES = [(), (0, 2), (2, 3)]


def counting(shape, dtype):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def address(x):
    return np.asarray(x).ctypes.data


@pytest.mark.parametrize("dtype", [*STANDARD, td.float16], ids=str)
def test_dlpack_with_numpy_shares_both_ways(dtype):
    for shape in SHAPES:
        source = counting(shape, dtype)
        imported, own = td.from_dlpack(source), td.asarray(source)
        view = np.asarray(own)
        for x, memory in ((imported, source), (own, view)):
            same(np.from_dlpack(x), source)
            assert address(x) == address(np.from_dlpack(x, copy=False)) == address(memory)
        assert not np.shares_memory(np.from_dlpack(own, copy=True), view)
        assert not np.shares_memory(np.asarray(td.from_dlpack(source, copy=True)), source)


class Producer:
    """A library that knows only the first DLPack protocol."""

    def __init__(self, x, device=(1, 0)):
        self.x, self.device = x, device

    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()

    def __dlpack_device__(self):
        return self.device


class Elsewhere:
    """An array on a Metal device, whose library can copy it to the CPU."""

    def __init__(self, x):
        self.x = x

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert dl_device == (1, 0) and copy is not False
        return self.x.__dlpack__(max_version=max_version, copy=True)

    def __dlpack_device__(self):
        return 8, 0


@pytest.mark.parametrize(("convert", "error"), [(td.from_dlpack, BufferError), (td.asarray, ValueError)])
def test_a_source_on_another_device_is_asked_for_a_copy(convert, error):
    for source in (normal(2, 3), td.ones(2, td.bfloat16)):
        same(convert(Elsewhere(source)), np.asarray(source))
        with pytest.raises(error, match=r"cannot avoid a copy, because it is on the DLPack device \(8, 0\)"):
            convert(Elsewhere(source), copy=False)


@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16], ids=str)
def test_an_exported_copy_is_flagged(dtype):
    def flags(x, copy):
        capsule = x.__dlpack__(max_version=(1, 0), copy=copy)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        return ctypes.c_uint64.from_address(tensor + 24).value  # after the version, the context and the deleter

    x, is_copied = td.ones(2, dtype), 2
    assert [flags(x, None), flags(x, False), flags(x, True), flags(td.Ref(x), None)] == [0, 0, is_copied, is_copied]


def test_bfloat16_goes_through_dlpack():
    x = td.asarray([1.5, -3e38], td.bfloat16)
    same(td.from_dlpack(Producer(x)), x.numpy())
    assert address(td.from_dlpack(Producer(x))) == address(x)
    with pytest.raises((RuntimeError, BufferError), match="Unsupported dtype"):
        np.from_dlpack(x)


def test_memory_that_cannot_be_shared_is_copied_unless_that_is_forbidden():
    source = normal(4, 6)
    unaligned = np.frombuffer(bytes(17), np.float32, offset=1)
    for awkward in (source.T, source[::-1, ::2], source.astype(">f4"), unaligned):
        same(td.from_dlpack(awkward), awkward.astype(np.float32))
        with pytest.raises(BufferError, match="cannot avoid a copy"):
            td.from_dlpack(awkward, copy=False)
        with pytest.raises(ValueError, match="cannot avoid a copy"):
            td.asarray(awkward, copy=False)
    for value, dtype in (([1], None), (1.0, None), (source, td.float64), (td.ones(2), td.int8)):
        with pytest.raises(ValueError, match="cannot avoid a copy"):
            td.asarray(value, dtype, copy=False)


def test_bad_exchanges_are_refused():
    x = td.ones(2)
    with pytest.raises(BufferError, match="Move it to the CPU"):
        td.from_dlpack(Producer(x, (2, 0)))
    with pytest.raises(BufferError, match="only to the CPU"):
        x.__dlpack__(dl_device=(2, 0))
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(td.Ref(x), copy=False)
    with pytest.raises(TypeError, match="__dlpack__, but got list"):
        td.from_dlpack([1])
    with pytest.raises(td.TraceError, match="no value yet"):
        td.jit(np.from_dlpack)(x)


def test_only_what_asked_to_share_sees_a_write():
    source = np.zeros(4, np.float32)
    shared = td.asarray(source, copy=False)
    assert td.asarray(shared, copy=False) is td.astype(shared, td.float32, copy=False) is shared
    separate = [td.asarray(source), td.array(shared), shared.copy(), shared[::-1].copy(), copy.copy(shared)]
    separate += [shared.astype(td.float32), td.reshape(shared, -1, copy=True), copy.deepcopy(shared)]
    source += 1
    assert [x.sum().item() for x in (shared, *separate)] == [4] + [0] * len(separate)
    shared[0] = 9
    assert (shared.tolist(), source.tolist()) == ([9, 1, 1, 1], [1, 1, 1, 1])


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="this NumPy makes every import read-only")
def test_a_consumers_write_changes_the_exported_array_alone():
    x = td.asarray(np.ones(3, np.float32))
    twin, ref, pending, captures = td.asarray(x), td.Ref(x), x * 2, td.jit(lambda: x + 0)
    captures()
    np.from_dlpack(x)[...] = 7
    np.from_dlpack(ref)[...] = 8
    assert [y.tolist() for y in (x, twin, ref, pending, captures())] == [[n] * 3 for n in (7, 1, 1, 2, 1)]

    whole = td.asarray(np.ones(3, np.float32))
    column = whole.reshape(3, 1)
    td.eval(column)
    np.from_dlpack(column)[...] = 7
    assert whole.tolist() == [1, 1, 1]

    for scalar in (td.asarray(0.375), td.full((), 0.375)):
        np.from_dlpack(scalar)[...] = 7
        assert (scalar.item(), (whole * 0.375)[0].item(), td.asarray(0.375).item()) == (7, 0.375, 0.375)

    frozen = bytes(4)
    np.from_dlpack(td.asarray(frozen, copy=False))[...] = 7
    assert list(frozen) == [0] * 4


def test_exporting_keeps_a_derivative():
    assert td.grad(lambda x: (np.from_dlpack(x).sum() * x).sum())(td.ones(2)).tolist() == [2, 2]


def test_shared_memory_is_never_donated(mode):
    step, source = mode(lambda x: x + 1), np.zeros(1 << 16, np.float32)
    imported, own = td.from_dlpack(source), td.asarray(source)
    exported, ref = np.from_dlpack(own), td.Ref(td.from_dlpack(source))
    imported, own = step(imported), step(own)
    ref[0] += 1
    assert (imported[0].item(), own[0].item(), ref[0].item()) == (1, 1, 1)
    td.eval(imported, own, ref, td.ones(1 << 16) * 5)
    assert not source.any()
    assert not exported.any()


def test_shared_memory_lives_as_long_as_its_last_user():
    source = np.arange(5.0)
    alive, x = weakref.ref(source), td.from_dlpack(Producer(source))
    del source
    assert x.tolist() == [0, 1, 2, 3, 4]
    del x
    gc.collect()
    assert alive() is None
    before, exported = td.get_active_memory(), np.from_dlpack(td.arange(1000))
    assert td.get_active_memory() == before + 4000
    del exported
    assert td.get_active_memory() == before


def test_the_buffer_protocol():
    source = array.array("h", [1, 2])
    shared, separate = td.asarray(source, copy=False), td.asarray(source)
    source[0] = 5
    same(shared, np.array([5, 2], np.int16))
    same(separate, np.array([1, 2], np.int16))
    same(td.asarray(b"ab"), np.array([97, 98], np.uint8))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "bfloat16", "float16", "float32", "complex64"])
def test_dlpack_with_torch_shares_both_ways(name):
    import torch

    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    x = td.from_dlpack(tensor)
    assert (x.dtype, x.tolist(), address(x)) == (getattr(td, name), tensor.tolist(), tensor.data_ptr())
    assert td.from_dlpack(tensor.T).tolist() == td.asarray(tensor.T).tolist() == tensor.T.tolist()
    assert address(td.asarray(tensor)) != address(td.asarray(tensor, copy=False)) == tensor.data_ptr()

    y = td.flip(x, 1)
    back = torch.from_dlpack(y)
    assert (back.dtype, back.tolist(), back.data_ptr()) == (tensor.dtype, tensor.flip(1).tolist(), address(y))
    back.zero_()
    assert not y.any()


def loaded(value):
    model = td.nn.Linear(1, 2)
    model.load_state_dict({"bias": value}, strict=False)
    return model.bias


WAYS_IN = [td.asarray, td.from_dlpack, td.Ref, lambda x: td.zeros(2) + x, td.jit(lambda x: x * 1), loaded]


@pytest.mark.peer
def test_torchs_lazy_views_give_their_values(tmp_path):
    import torch

    z = torch.tensor([1 + 2j, 3 - 4j])
    for view in (z.conj().imag, torch._neg_view(z.real.contiguous()), torch._efficientzerotensor(2), z.conj()):
        for convert in WAYS_IN[:-1] if view.is_complex() else WAYS_IN:
            assert convert(view).tolist() == view.clone().tolist()
        td.save(tmp_path / "view.npy", view)
        assert td.load(tmp_path / "view.npy").tolist() == view.clone().tolist()
        with pytest.raises(BufferError, match="lazy view"):
            td.from_dlpack(view, copy=False)
        with pytest.raises(ValueError, match="lazy view"):
            td.asarray(view, copy=False)


@pytest.mark.parametrize("convert", WAYS_IN)
def test_memory_that_is_not_the_value(convert):
    assert convert(np.array([1, 2], ">f4")).tolist() == [1, 2]
    assert (convert(np.array([2, 0], np.uint8).view(bool)) + 0).tolist() == [1, 0]
    with pytest.raises(td.DTypeError, match="with filled"):
        convert(np.ma.array([1.0, 2.0], mask=[False, True]))


def test_a_hidden_mask_and_a_sparse_array_are_refused():
    class Variable:
        def __init__(self, mask):
            self.mask = mask

        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1.0, 2.0], mask=self.mask)

    assert td.asarray(Variable(False)).tolist() == [1, 2]
    with pytest.raises(td.DTypeError, match="with filled"):
        td.asarray(Variable([False, True]))
    with pytest.raises(td.DTypeError, match="with toarray"):
        td.asarray(scipy.sparse.eye_array(2))


@pytest.mark.parametrize("kind", [td.asarray, td.Ref])
def test_raw_bytes(kind):
    for dtype, shape in itertools.product((td.bool, td.uint8, td.int32, td.float64), [(), (1,), (0, 2), (2, 3)]):
        source = np.asarray(counting(shape, int) + 3, dtype).T
        assert bytes(kind(source)) == bytes(source)
    assert bytes(kind(td.ones(1, td.bfloat16))) == np.uint16(0x3F80).tobytes()
    assert bytearray(kind(np.array([1, 2], np.uint8))) == b"\1\2"
    with pytest.warns(UserWarning, match=r"bytearray\(bytes\(x\)\)"):
        narrowed = bytearray(kind([1, 2]))
    assert narrowed == b"\1\2"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickle_and_copy(duplicate):
    for dtype in (td.bool, td.uint64, td.bfloat16, td.complex64):
        for shape in SHAPES:
            same(duplicate(td.asarray(counting(shape, dtype)).T), counting(shape, dtype).T)
    for kind in (td.asarray, td.Ref, td.nn.Parameter):
        original = kind(td.ones(2, td.bfloat16))
        twin = duplicate(original)
        twin[0] = 5
        assert (type(twin), twin.dtype, twin.tolist(), original.tolist()) == (
            type(original),
            td.bfloat16,
            [5, 1],
            [1, 1],
        )

    def scaled(x, weak):
        assert (duplicate(weak) * td.ones((), td.float64)).item() == 0.1
        assert (duplicate(weak) * td.ones((), td.bfloat16)).dtype == td.bfloat16
        return x * weak

    assert td.vjp(scaled, td.ones(()), 0.1)[0].item() == np.float32(0.1)


def test_a_pickle_keeps_one_ref_as_one():
    first, second = pickle.loads(pickle.dumps([td.Ref(td.zeros(2))] * 2))
    first += 1
    assert second.tolist() == [1, 1]


def test_matplotlib_draws_what_it_would_for_numpy():
    def pixels(convert):
        x, image = convert(np.linspace(0, 3, 20, dtype=np.float32)), convert(normal(6, 6))
        figure = Figure((4, 3), dpi=40)
        line, dots, picture, bins, bars, contours = figure.subplots(2, 3).flat
        line.plot(x, x * x)
        line.fill_between(x, x, -x)
        line.axhline(x.max())
        dots.scatter(x, -x, c=x)
        picture.imshow(image)
        bins.hist(x * x)
        bars.bar(x[:3], x[3:6], 0.1)
        contours.contour(image)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    same(pixels(td.asarray), pixels(np.asarray))


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "Newton-CG"])
def test_scipy_minimizes_a_jitted_value_and_grad(method):
    def rosenbrock(x):
        return td.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    function = td.jit(td.value_and_grad(rosenbrock))
    found = scipy.optimize.minimize(function, np.array([1.3, 0.7, 0.8, 1.9]), jac=True, method=method, tol=1e-10)
    close(found.x, np.ones(4), 1e-4)
    assert function.cache_info().traces == 1


def test_einops(mode):
    def pipeline(x):
        patches = einops.array_api.rearrange(x, "b (h p) c -> b h (p c)", p=2)
        pooled = einops.array_api.reduce(patches, "b h d -> b d", "mean")
        packed, shapes = einops.array_api.pack([einops.array_api.repeat(pooled, "b d -> b d 2"), x], "b *")
        return einops.array_api.unpack(packed, shapes, "b *")[0]

    x = normal(2, 6, 4)
    close(mode(pipeline)(td.asarray(x)), pipeline(x))
    close(mode(td.grad(lambda x: pipeline(x).sum()))(x), np.full(x.shape, 2 / 3))
    same(einops.array_api.asnumpy(td.asarray(x)), x)


def test_numpys_functions_take_arrays():
    x = np.abs(normal(3, 4))
    calls = [
        *(np.sum, np.ravel, np.trace, np.real, np.conj, np.cumsum, np.argsort, np.sort, np.copy, np.median),
        lambda x: np.argsort(x, axis=None),
        lambda x: np.round(x, 2),
        lambda x: np.clip(x, 0.2, 0.5),
        lambda x: np.take(x, [1, 9], axis=0, mode="wrap"),
        lambda x: np.repeat(x, 2, axis=1),
        lambda x: np.nonzero(x > 1)[1],
    ]
    for call in calls:
        close(call(td.asarray(x)), call(x))
