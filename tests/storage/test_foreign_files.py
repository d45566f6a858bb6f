"""A file of another format is called by its name, wherever it is handed in."""

import bz2
import json
import lzma
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import numpy as np
import onnx
import pytest
import scipy.io
import scipy.io.wavfile
from PIL import Image

import treadle as td
from treadle.cli import main


def tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "weights")


def database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("create table weights (value)")


def zip_of(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "")

    return write


def bare_onnx(path):
    path.write_bytes(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])).SerializeToString())


WRITERS = [
    ("ONNX", lambda path: td.jit(td.sin).trace(td.ones(2)).export_onnx(path)),
    ("ONNX", bare_onnx),
    ("MATLAB", lambda path: scipy.io.savemat(path, {"w": np.ones(2)})),
    ("WAV", lambda path: scipy.io.wavfile.write(path, 8000, np.ones(2, np.int16))),
    ("PNG", lambda path: Image.new("L", (2, 2)).save(path, "png")),
    ("JPEG", lambda path: Image.new("L", (2, 2)).save(path, "jpeg")),
    ("bzip2", lambda path: path.write_bytes(bz2.compress(bytes(99)))),
    ("xz", lambda path: path.write_bytes(lzma.compress(bytes(99)))),
    ("tar archive", tar),
    ("SQLite", database),
    ("sharded", lambda path: path.write_text(json.dumps({"metadata": {}, "weight_map": {}}, indent=2))),
    ("JSON", lambda path: path.write_text(json.dumps({"n_layer": 12}))),
    ("It is text", lambda path: np.savetxt(path, np.eye(2))),
    ("Keras", zip_of("metadata.json", "config.json", "model.weights.h5")),
    ("PyTorch checkpoint", zip_of("model/data.pkl", "model/version")),
]


def assert_named(path, cause, capsys):
    for load in (td.load, td.load_program):
        with pytest.raises(ValueError, match=cause):
            load(path)
    assert main(["inspect", str(path)]) == 1
    assert cause in capsys.readouterr().err


@pytest.fixture
def path(tmp_path_factory):
    """With no word of the test's name in it, which an error would repeat."""
    return tmp_path_factory.mktemp("files") / "file"


@pytest.mark.parametrize(("cause", "write"), WRITERS)
def test_the_format_is_named(cause, write, path, capsys):
    write(path)
    assert_named(path, cause, capsys)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_formats_are_named(path, capsys):
    import torch

    model = torch.nn.Linear(2, 2)
    for is_zip in (True, False):
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=is_zip)
        assert_named(path, "PyTorch checkpoint", capsys)
    torch.jit.script(model).save(path)
    assert_named(path, "TorchScript", capsys)
    with path.open("wb") as file:
        torch.export.save(torch.export.export(model, (torch.ones(2),)), file)
    assert_named(path, "PyTorch exported", capsys)
