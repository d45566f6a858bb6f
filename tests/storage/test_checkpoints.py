"""GGUF files, sharded checkpoints, metadata, and quantised arrays in Treadle's own files."""

import json
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf_files import finish
from safetensors.numpy import save_file

import treadle as td
from tests.support.helpers import close, normal, same
from tests.support.quantized import random_weights

METADATA = {
    "general.architecture": "test",
    "test.count": 3,
    "test.words": ["a", "é"],
    "test.rates": [0.5, 2.0],
    "test.lists": [["a"], ["b", "c"]],
}


def write(path, **tensors):
    """Each tensor is an array, or a type and its bytes."""
    writer = gguf.GGUFWriter(path, "test")
    writer.add_uint32("test.count", 3)
    for name in ("test.words", "test.rates", "test.lists"):
        writer.add_array(name, METADATA[name])
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return path


def blocks(kind, *shape):
    """Bytes that take every value. Those of the odd places are kept small, so that each float16 is finite."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] // block, size), np.uint8)
    data[..., 1 :: 2 if block > 32 or kind == Kind.Q4_1 else size] &= 0xBF
    return kind, data.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("shape", [(64,), (5, 32), (37, 96), (2, 20, 64), (300, 4096)])
@pytest.mark.parametrize(("kind", "bits"), [(Kind.Q8_0, 8), (Kind.Q4_0, 4)])
def test_two_types_stay_quantised(kind, bits, shape, tmp_path):
    _, data = tensor = blocks(kind, *shape)
    q, values = td.load(write(tmp_path / "model.gguf", w=tensor))["w"], gguf.dequantize(data, kind)
    assert (type(q), q.shape, q.bits, q.group_size) == (td.QuantizedArray, shape, bits, 32)
    same(td.dequantize(q), values)
    if len(shape) == 2:
        close(td.nn.linear(x := normal(2, shape[1]), q), x @ values.astype(np.float64).T)


def test_floats_and_integers_keep_their_dtype_and_other_types_become_float32(tmp_path):
    plain = {str(dtype): (9 * normal(3, 5)).astype(dtype) for dtype in (td.float64, td.float32, td.float16, td.int16)}
    others = {kind.name: blocks(kind, 3, 512) for kind in (Kind.Q4_1, Kind.Q5_0, Kind.Q4_K, Kind.Q6_K, Kind.IQ4_NL)}
    brain = normal(3, 5).astype(td.bfloat16)
    loaded = td.load(write(tmp_path / "model.gguf", **plain, **others, brain=(Kind.BF16, brain.view(np.uint8))))
    for name, values in (plain | {"brain": brain} | {n: gguf.dequantize(x, k) for n, (k, x) in others.items()}).items():
        same(loaded[name], values)


def test_loading_holds_no_second_copy(tmp_path):
    path = write(tmp_path / "model.gguf", w=blocks(Kind.Q4_0, 8192, 4096))
    td.clear_cache()
    tracemalloc.start()
    try:
        size = td.load(path)["w"].nbytes
        current, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 8192 * 4096 * 18 // 32 and peak - (size if current > size else 0) < 1.2 * size


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    content = write(path := tmp_path / "model.gguf", first=normal(8), last=blocks(Kind.Q8_0, 16, 32)).read_bytes()
    for size in range(9, len(content), 7):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated" if size < len(content) - 544 else "truncated: 'last' ends"):
            td.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (struct.pack("<QQI", 32, 4, Kind.Q8_0), struct.pack("<QQI", 32, 4, 77), "'weight' as the unknown type 77"),
        (struct.pack("<QQI", 32, 4, Kind.Q8_0), struct.pack("<QQI", 32, 1, Kind.Q8_1), "'weight' as Q8_1"),
        (struct.pack("<QQI", 32, 4, Kind.Q8_0), struct.pack("<QQI", 16, 4, Kind.Q8_0), "'weight' has the shape"),
        (struct.pack("<QQI", 32, 4, Kind.Q8_0), struct.pack("<QQI", 2**60, 2**60, Kind.Q8_0), "'weight' ends at"),
        (np.float16(1).tobytes() + b"\x7f", np.float16("nan").tobytes() + b"\x7f", "'weight' holds NaN"),
        (struct.pack("<QQI", 32, 4, Kind.Q8_0), struct.pack("<QQI", 2**63, 0, Kind.Q8_0), "'weight' has the shape"),
        (b"GGUF\x03", b"GGUF\x09", "version"),
        (struct.pack("<IQ", 6, 2), struct.pack("<IQ", 6, 2**60), "truncated or damaged"),
        (b"other1", b"weight", "two tensors named 'weight'"),
    ],
)
def test_a_damaged_file_names_its_tensor(old, new, message, tmp_path):
    weight = Kind.Q8_0, gguf.quantize(np.full((4, 32), 127, np.float32), Kind.Q8_0)
    content = write(path := tmp_path / "model.gguf", weight=weight, other1=normal(3)).read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))
    with pytest.raises(ValueError, match=f"model.gguf.*{message}"):
        td.load(path)


def test_metadata(tmp_path):
    assert td.load_metadata(write(tmp_path / "model.gguf", w=normal(3))) == METADATA
    save_file({"w": normal(3)}, tmp_path / "theirs.safetensors", {"format": "np"})
    assert td.load_metadata(tmp_path / "theirs.safetensors") == {"format": "np"}
    for name in ("ours.safetensors", "ours.npz"):
        td.save(tmp_path / name, [normal(3)])
        assert td.load_metadata(tmp_path / name) == {}
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="HTML"):
        td.load_metadata(tmp_path / "page.gguf")


@pytest.fixture
def index(tmp_path):
    places = {name: f"model-0000{number}-of-00002.safetensors" for name, number in (("a", 1), ("b", 2), ("c", 1))}
    for file in set(places.values()):
        save_file({name: normal(ord(name)) for name in places if places[name] == file}, tmp_path / file)
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 1176}, "weight_map": places}))
    return path


def test_shards_load_from_their_index_or_their_folder(index):
    assert td.load_metadata(index.parent) == {"total_size": 1176}
    loaded = [td.load(index), td.load(index.parent)]
    index.unlink()
    for arrays in (*loaded, td.load(index.parent)):
        assert arrays.keys() == set("abc")
        for name, array in arrays.items():
            same(array, normal(ord(name)))


def test_shards_that_are_missing_or_at_odds_are_named(index):
    folder, second = index.parent, index.with_name("model-00002-of-00002.safetensors")

    def refused(message):
        with pytest.raises(ValueError, match=message):
            td.load(folder)

    save_file({"a": normal(1), "b": normal(1)}, second)
    refused("an earlier shard hold 'a'")
    save_file({"d": normal(1)}, second)
    refused("puts 'b' in 'model-00002-of-00002.safetensors', which lacks it")
    second.write_bytes(second.read_bytes()[:-1])
    refused("shard 'model-00002-of-00002.safetensors' cannot be read. It is truncated")
    second.unlink()
    refused("puts 'b' in .* not a file in the same folder")
    index.write_text(json.dumps({"weight_map": {"a": f"../{folder.name}/model-00001-of-00002.safetensors"}}))
    refused("not a file in the same folder")
    index.write_text('{"weight_map": {')
    refused("not valid JSON")
    index.unlink()
    refused("1 of the 2 shards")
    save_file({}, folder / "adapter.safetensors")
    refused("several checkpoints")


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_quantised_arrays_are_saved_at_their_own_size(suffix, tmp_path):
    arrays = {"a": random_weights(100, 512, 4)[0], "b": [td.quantize(normal(2, 48, 128).astype(td.bfloat16))]}
    td.save(path := tmp_path / f"weights{suffix}", arrays)
    loaded = td.load(path)
    assert td.tree.flatten(loaded)[1] == td.tree.flatten(arrays)[1]
    td.tree.map(lambda x, y: same(x, y.numpy()), loaded, arrays)
    assert path.stat().st_size < arrays["a"].nbytes + arrays["b"][0].nbytes + 2000


def test_version_2_files_still_open():
    loaded = td.load(Path(__file__).parents[1] / "stored" / "version_2.safetensors")
    for bits in (8, 4):
        same(
            td.dequantize(loaded[bits]),
            np.float32((np.arange(18 * 32) % 2**bits - 2 ** (bits - 1)).reshape(18, 32) / 4),
        )


def test_a_description_that_does_not_fit_its_arrays_is_refused(tmp_path):
    td.save(path := tmp_path / "weights.safetensors", q := td.quantize(normal(16, 64)))
    content = path.read_bytes()
    assert rb"\"version\":2" in content
    for old, new in ((b":8,", b":4,"), (b":8,", b":7,"), (b":32,", b":-8,")):
        path.write_bytes(content.replace(old, new, 1))
        with pytest.raises(ValueError, match="damaged"):
            td.load(path)
    with pytest.raises(ValueError, match="holds one array"):
        td.save(tmp_path / "weights.npy", q)
