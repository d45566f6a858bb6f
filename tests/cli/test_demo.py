import re
import subprocess
import sys

import numpy as np
import pytest

import treadle as td
from treadle.demo import training
from treadle.demo.corpus import TextError, python_manual, read_text
from treadle.demo.model import GPT, Config
from treadle.runtime import stream as streams

WESTERN = "Le café était déjà fermé, naïve “quote” – so we walked on.\nIt rained all the way home.\n" * 20
RUSSIAN = "Мороз и солнце; день чудесный!\nЕще ты дремлешь, друг прелестный, пора, красавица, проснись.\n" * 20
JAPANESE = "吾輩は猫である。名前はまだ無い。\nどこで生れたかとんと見当がつかぬ。\n" * 20


def demo(*arguments):
    return subprocess.run(
        [sys.executable, "-X", "utf8", "-m", "treadle", "demo", *arguments], capture_output=True, encoding="utf-8"
    )


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value[:9],
)
def test_encodings_and_line_ends(tmp_path, text, encoding, line_end):
    path = tmp_path / "text"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_text(path)[0] == text


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b"\xef\xbb\xbf \r\n", "is empty"), (b"short", "too short"), (None, "Cannot read"),
     (np.random.default_rng(0).bytes(5000), "--encoding")],
    ids=["empty", "blank", "short", "missing", "binary"],
)  # fmt: skip
def test_unusable_files_get_one_clear_line(tmp_path, data, message):
    path = tmp_path / "text"
    if data is not None:
        path.write_bytes(data)
    done = demo("--text", str(path))
    assert done.returncode == 1
    assert message in done.stderr and str(path) in done.stderr and done.stderr.count("\n") == 1


def test_a_wrong_encoding_is_refused(tmp_path):
    (tmp_path / "text").write_bytes(WESTERN.encode("cp1252"))
    with pytest.raises(TextError, match="not valid utf-8"):
        read_text(tmp_path / "text", "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_whole_file_decides_its_encoding(tmp_path, encoding):
    text = "It rained all the way home.\n" * 10_000 + "The café charged £5.\n"
    (tmp_path / "text").write_text(text, encoding)
    assert read_text(tmp_path / "text")[0] == text


def test_a_named_encoding_is_trusted(tmp_path):
    text = "\x1b[31mčervená\x1b[0m\n" * 20
    (tmp_path / "text").write_text(text, "iso8859-2")
    assert read_text(tmp_path / "text", "iso8859-2") == (text, "iso8859-2")
    with pytest.raises(TextError, match="--encoding needs the name"):
        read_text(tmp_path / "text", "czech")


def test_held_out_text_is_not_trained_on():
    paragraphs = python_manual().split("\n\n")
    assert len(paragraphs) == len(set(paragraphs))
    for length in (training.SHORTEST_TEXT, 7777, 100_000):
        seen, held_out = training.split_text(np.arange(length))
        assert held_out.size and not np.intersect1d(seen, held_out).size


def test_the_whole_step_is_one_compiled_call(monkeypatch):
    step = training.make_step(GPT(Config(11, 8, 16, 2, 1)), 10)
    windows, jobs, prepare = np.zeros((2, 9), np.int32), [], streams.prepare
    td.eval(step(windows))
    monkeypatch.setattr(streams, "prepare", lambda *job: jobs.append(job) or prepare(*job))
    td.eval(step(windows))
    assert len(jobs) == 1


def test_it_learns(tmp_path):
    (tmp_path / "text").write_text(WESTERN, "utf-16")
    done = demo("--text", str(tmp_path / "text"), "--steps", "60")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Held-out loss: ([\d.]+)", done.stdout)[1]) < 0.5
    assert "tokens per second" in done.stdout
    assert "walked" in done.stdout.split("Sample:")[1]
