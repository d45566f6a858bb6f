"""`save` and `load`, against the safetensors and NumPy libraries."""

import collections
import dataclasses
import gc
import io
import json
import os
import pickle
import stat
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import treadle as td
from treadle.ir import dtypes
from treadle.storage import array_bytes as elements
from treadle.storage.atomic import atomic_write
from treadle.storage.safetensors_format import read_safetensors, write_safetensors

FIXTURES = Path(__file__).parents[1] / "stored"
DTYPES = list(dtypes.KIND)
trees = pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
needs_complex = pytest.mark.skipif(
    safetensors.__version__.startswith("0.4."), reason="this safetensors lacks complex64"
)
formats = pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy"])


def sample(dtype, shape=(2, 3, 4)):
    """Random bits, so NaNs with payloads too."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(0).integers(0, 2 if dtype == np.bool_ else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


def spelled(value):
    """A form that is equal only for the same types, order and bits."""
    if isinstance(value, dict):
        return "dict", [(spelled(key), spelled(child)) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spelled(child) for child in value]
    if isinstance(value, td.Array | td.Ref | np.ndarray):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return repr(value)


def round_trip(path, value):
    td.save(path, value)
    return td.load(path)


def nested():
    """What the files under tests/stored hold. Neither they nor this may ever change."""
    return {
        "model": {"layers.0.weight": np.arange(6, dtype=np.float32).reshape(2, 3), "a/b": np.array([1.5], td.bfloat16)},
        "model.layers.0.weight": np.array(True),
        "empty": [{}, [], (), np.zeros((0, 2), np.int8)],
        "numbers": {"step": 2**53 + 1, "huge": -(10**30), "rate": 0.1, "done": False, "root": 1j},
        "listed": (1, 0.1, -0.0, float("nan"), -float("inf"), True, None, "naïve", complex(0.1, -0.0)),
        "keys": {0: np.array([7], np.uint64), "0": np.array([8], np.uint16), (1, "x"): None, None: 2.5, "": "x"},
    }


@formats
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_rank_keeps_its_bits(tmp_path, suffix, dtype):
    for shape in [(), (0,), (3, 0, 2), (2, 3, 4)]:
        loaded = round_trip(tmp_path / f"x{suffix}", td.asarray(sample(dtype, shape)))
        assert type(loaded) is td.Array and loaded.dtype is dtype
        assert spelled(loaded) == spelled(sample(dtype, shape))


@needs_complex
def test_the_safetensors_library_agrees(tmp_path):
    arrays = {str(dtype): sample(dtype) for dtype in DTYPES if dtype != td.complex128}
    arrays |= {"a.b/c": sample(np.int8, ()), "none": sample(np.float32, (0, 3))}
    td.save(tmp_path / "ours.safetensors", arrays)
    with safetensors.safe_open(tmp_path / "ours.safetensors", "np") as file:
        assert file.metadata() is None and set(file.keys()) == set(arrays)
        assert spelled({name: file.get_tensor(name) for name in arrays}) == spelled(arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "theirs.safetensors", {"format": "pt"})
    assert spelled(sorted(td.load(tmp_path / "theirs.safetensors").items())) == spelled(sorted(arrays.items()))


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_numpy_agrees(tmp_path, savez):
    arrays = {str(dtype): sample(dtype) for dtype in DTYPES} | {"a.b/c.npy": sample(np.int8, ())}
    td.save(tmp_path / "ours.npz", arrays)
    with np.load(tmp_path / "ours.npz") as file:
        assert spelled({**file, "bfloat16": file["bfloat16"].view(td.bfloat16)}) == spelled(arrays)
    savez(tmp_path / "theirs.npz", **arrays)
    assert spelled(td.load(tmp_path / "theirs.npz")) == spelled(arrays)


@formats
@pytest.mark.parametrize("chunk", [8, 40, 1 << 20])
def test_any_layout_is_written_and_read(tmp_path, monkeypatch, suffix, chunk):
    monkeypatch.setattr(elements, "_CHUNK_BYTES", chunk)
    x = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    for view in [x.T, x[::-1, ::2], x.astype(">i4"), x.astype(">i4").T, np.broadcast_to(x[0, 0], (2, 5))]:
        expected = spelled(np.ascontiguousarray(view, np.int32))
        assert spelled(round_trip(tmp_path / f"x{suffix}", view)) == expected
        np.save(tmp_path / "theirs.npy", view)
        assert spelled(td.load(tmp_path / "theirs.npy")) == expected


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions_and_loose_bools(tmp_path, version):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, np.array([0, 1, 2, 255], np.uint8).view(bool), version)
    assert td.load(tmp_path / "x.npy").astype(td.int32).tolist() == [0, 1, 1, 1]


@formats
def test_views_refs_and_lazy_results(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    assert round_trip(path, td.broadcast_to(td.asarray([7, 8, 9]), (2, 3))).tolist() == [[7, 8, 9]] * 2
    ref = td.Ref(td.arange(4).reshape(2, 2).T)
    ref[0] += 10
    loaded = round_trip(path, ref)
    td.save(path, td.zeros(4))
    assert (loaded + 1).tolist() == [[11, 13], [2, 4]]


def test_npy_takes_numbers_whole(tmp_path):
    td.save(tmp_path / "x.npy", [[0.1, 2]])
    assert np.load(tmp_path / "x.npy").tolist() == [[0.1, 2]]


@trees
def test_trees_come_back_exactly(tmp_path, suffix):
    x = np.arange(3)
    keys = [
        "__metadata__",
        "treadle.structure",
        "a\0b",
        "a_b",
        "\ud800",
        "",
        "/",
        "../x",
        "x",
        "x.npy",
        "k" * 2**16,
    ]
    odd = {key: x + index for index, key in enumerate(keys)}
    for value in [nested(), odd, {}, [], None, 0.1, {"a": {}}, [x, x], {1: x}, {"array": x}, {"b": x, "a": x > 0}]:
        assert spelled(round_trip(tmp_path / f"x{suffix}", value)) == spelled(value)
        if suffix == ".safetensors":
            safetensors.deserialize((tmp_path / "x.safetensors").read_bytes())


@trees
def test_other_libraries_see_dotted_names_and_numbers(tmp_path, suffix):
    td.save(tmp_path / f"x{suffix}", {"model": {"0.bias": td.ones(1)}, "step": 3, "pair": [td.zeros(())]})
    found = np.load(io.BytesIO((tmp_path / "x.npz").read_bytes())) if suffix == ".npz" else None
    found = found or safetensors.numpy.load_file(tmp_path / "x.safetensors")
    assert [found[name].tolist() for name in ["model.0.bias", "step", "pair.0"]] == [[1], 3, 0]


def test_records_become_dicts(tmp_path):
    pair, box = collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Box", ["item"])
    value = collections.OrderedDict(x=box(pair(1, "two")))
    assert round_trip(tmp_path / "x.npz", value) == {"x": {"item": {"a": 1, "b": "two"}}}


@trees
def test_version_1_files_still_open(suffix):
    assert spelled(td.load(FIXTURES / f"version_1{suffix}")) == spelled(nested())


@trees
def test_version_1_complex_arrays_still_open(suffix):
    expected = {"single": np.array([1 + 2j], np.complex64), "double": np.array([[0.1 - 3j, 4j]])}
    assert spelled(td.load(FIXTURES / f"version_1_complex{suffix}")) == spelled(expected)


@trees
def test_training_resumes_with_the_same_bits(tmp_path, suffix):
    def start():
        model = td.nn.Linear(3, 2)
        return model, td.optim.AdamW(model.parameters(), lr=0.1)

    def step(model, optimizer):
        optimizer.step(td.nn.value_and_grad(model, lambda x: (model(x) ** 2).sum())(td.random.normal((4, 3)))[1])
        return spelled(model.state_dict())

    model, optimizer = start()
    step(model, optimizer)
    td.save(tmp_path / f"x{suffix}", [model.state_dict(), optimizer.state_dict(), td.random.get_state()])
    expected = step(model, optimizer)
    model, optimizer = start()
    restorers = [model.load_state_dict, optimizer.load_state_dict, td.random.set_state]
    for restore, state in zip(restorers, td.load(tmp_path / f"x{suffix}"), strict=True):
        restore(state)
    assert step(model, optimizer) == expected


@needs_complex
def test_flat_arrays_and_metadata_give_fixed_bytes():
    arrays = {"odd": sample(np.int8, (3,)), "wide": sample(np.complex128, (2,)), "narrow": sample(np.complex64, ())}
    first, second = io.BytesIO(), io.BytesIO()
    write_safetensors(first, arrays, {"a": "1", "b": "2"})
    write_safetensors(second, arrays, {"b": "2", "a": "1"})
    assert first.getvalue() == second.getvalue()
    assert spelled(read_safetensors(first)) == spelled((arrays, {"a": "1", "b": "2"}))
    assert spelled(safetensors.numpy.load(first.getvalue())["wide"]) == spelled(arrays["wide"][:, None].view(float))


@formats
def test_loading_and_saving_hold_no_second_copy(tmp_path, suffix):
    size = 64 << 20
    tracemalloc.start()
    try:
        td.save(tmp_path / f"x{suffix}", np.broadcast_to(np.uint8(1), (size,)))
        assert tracemalloc.get_traced_memory()[1] < size / 4
        assert td.load(tmp_path / f"x{suffix}").shape == (size,)
        assert tracemalloc.get_traced_memory()[1] < size * 1.25
    finally:
        tracemalloc.stop()


@formats
def test_a_loaded_array_is_counted_and_freed_at_once(tmp_path, suffix):
    td.save(tmp_path / f"x{suffix}", np.zeros(4096, np.uint8))
    gc.disable()
    try:
        before = td.get_active_memory()
        loaded = td.load(tmp_path / f"x{suffix}")
        assert td.get_active_memory() == before + 4096
        del loaded
        assert td.get_active_memory() == before
    finally:
        gc.enable()


def test_importing_treadle_imports_no_file_library():
    code = "import sys, numpy, llvmlite.binding; old = set(sys.modules); import treadle; print(*set(sys.modules) - old)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "treadle.storage" in modules and not {"safetensors", "zipfile"} & set(modules)


# Bad files


def refusal(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError) as caught:
        td.load(path)
    assert repr(str(path)) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def written(write, *args, **kwargs):
    file = io.BytesIO()
    write(file, *args, **kwargs)
    return file.getvalue()


def zipped(file, name):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, b"")


def headed(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def described(version, tree, **arrays):
    metadata = {"treadle.structure": json.dumps({"version": version, "tree": tree})}
    return safetensors.numpy.save(arrays, metadata) if arrays else headed({"__metadata__": metadata})


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


BAD_FILES = {
    "is empty": b"",
    "PyTorch": written(zipped, "archive/data.pkl"),
    "'notes.txt' is not an array": written(zipped, "notes.txt"),
    "HTML": b"\n<!DOCTYPE html><html>404</html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "is a pickle": pickle.dumps({"a": 1}),
    "object array": written(np.save, np.array([{}])),
    "never unpickles. The member is 'a.npy'": written(np.savez, a=np.array([{}])),
    "<U1": written(np.save, np.array(["a"])),
    "begins with b'1,2,3": b"1,2,3\n4,5,6\n",
    "appended": written(np.save, np.ones(2)) + b"\0",
    "version 4.0": b"\x93NUMPY\x04\x00" + bytes(20),
    "F8_E4M3": headed({"a": entry("F8_E4M3", [1], 0, 1)}, b"\0"),
    "disagree": headed({"a": entry("F32", [2], 0, 4)}, bytes(4)),
    "starts at byte 0, not 1": headed({"a": entry("U8", [1], 0, 1), "b": entry("U8", [1], 0, 1)}, b"\0"),
    "truncated": headed({"a": entry("U8", [2**50], 0, 2**50)}),
    "newer format version 3": described(3, {"set": []}),
    "unknown entry": described(1, {"set": []}),
    "'a' is missing": described(1, {"array": "a"}),
    "'a' has no place": described(1, None, a=np.ones(1)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    assert cause in refusal(tmp_path / "x.safetensors", BAD_FILES[cause])


@formats
def test_every_truncation_is_noticed(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    td.save(path, np.arange(5))
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        assert "truncated" in refusal(path, whole[:length])


@pytest.mark.parametrize("kind", ["safetensors", "npy", "npz", "compressed"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning", "ignore::UserWarning")
def test_a_changed_byte_raises_nothing_but_our_error(tmp_path, kind):
    path = tmp_path / ("x.npz" if kind == "compressed" else f"x.{kind}")
    value = np.arange(3) if kind == "npy" else {"a": np.arange(3), "b": np.ones(2)}
    td.save(path, value)
    whole = written(np.savez_compressed, **value) if kind == "compressed" else path.read_bytes()
    for position in range(len(whole)):
        for flip in (1, 12, 128):
            path.write_bytes(whole[:position] + bytes([whole[position] ^ flip]) + whole[position + 1 :])
            try:
                loaded = td.load(path)
            except ValueError as error:
                assert repr(str(path)) in str(error)
            else:
                assert path.suffix != ".npz" or spelled(loaded) == spelled(value)


# Failed and careful writes


def test_a_refused_value_leaves_the_old_file(tmp_path):
    path = tmp_path / "x.npz"
    td.save(path, "old")
    loop, fielded = [], dataclasses.make_dataclass("Fielded", ["width"], bases=(td.nn.Module,))
    loop.append(loop)
    for value, error, message in [
        ({"a": [td.nn.ReLU()]}, TypeError, r"ReLU at \['a'\]\[0\]. Save its state_dict"),
        (fielded(2), TypeError, "Fielded. Save its state_dict"),
        ({"a": np.array([{}])}, td.DTypeError, "object"),
        (np.ma.masked_array([1]), TypeError, "MaskedArray"),
        ({b"key": 1}, TypeError, "keys"),
        (loop, ValueError, "contains itself"),
        (td.ones(2)[td.asarray([5]) + 1], IndexError, "6"),
    ]:
        with pytest.raises(error, match=message):
            td.save(path, value)
    with pytest.raises(td.TraceError):
        td.jit(lambda x: td.save(path, x))(td.ones(1))
    with pytest.raises(ValueError, match="holds one array"):
        td.save(tmp_path / "x.npy", {"a": td.ones(1)})
    with pytest.raises(ValueError, match="ends in"):
        td.save(tmp_path / "x.pt", td.ones(1))
    with pytest.raises(TypeError, match="path as its first"):
        td.save(td.ones(1), path)
    with pytest.raises(FileNotFoundError, match=r"absent\W+x\.npz"):
        td.save(tmp_path / "absent/x.npz", 1)
    assert td.load(path) == "old" and os.listdir(tmp_path) == ["x.npz"]


@formats
@pytest.mark.posix
def test_a_failed_write_leaves_the_old_file(tmp_path, suffix):
    import resource

    path = tmp_path / f"x{suffix}"
    td.save(path, np.arange(2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"x{suffix}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            td.save(path, np.zeros(1 << 18))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert td.load(path).tolist() == [0, 1] and os.listdir(tmp_path) == [path.name]


@pytest.mark.posix
def test_permissions_and_links(tmp_path):
    path, link = tmp_path / "data", tmp_path / "link.npz"
    link.symlink_to("data")
    old = os.umask(0o027)
    try:
        td.save(link, 1)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o664)
        td.save(link, 2)
    finally:
        os.umask(old)
    assert link.is_symlink() and td.load(path) == 2 and stat.S_IMODE(path.stat().st_mode) == 0o664
    os.mkfifo(tmp_path / "pipe.npz")
    with pytest.raises(OSError, match="Not a regular file"):
        td.save(tmp_path / "pipe.npz", 1)


@pytest.mark.skipif(os.name == "posix" and os.geteuid() == 0, reason="root may write any file")
@pytest.mark.posix
def test_a_read_only_file_is_not_replaced(tmp_path):
    td.save(tmp_path / "x.npz", 1)
    (tmp_path / "x.npz").chmod(0o444)
    with pytest.raises(PermissionError):
        td.save(tmp_path / "x.npz", 2)
    assert td.load(tmp_path / "x.npz") == 1
