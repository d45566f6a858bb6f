"""Processes that get SIGKILL as they write, and what they leave.

`python -m tests.support.killed_writers each NAME` kills one writer after each of its operations on files in turn.
`python -m tests.support.killed_writers timed COUNT` kills every writer that many times, at random moments.
Either prints how many kills left which files, and fails if a file is not whole or partial files pile up.
"""

import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import treadle as td
from treadle.runtime.code_cache import CodeCache

FILE_OPERATIONS = {"open", "flock", "write", "writelines", "flush", "fsync", "replace", "unlink"}


def weights(version, size):
    return np.full(size + version, version, np.float32)


def saver(suffix, version, size):
    value = weights(version, size) if suffix == "npy" else {name: weights(version, size) for name in "ab"}
    return lambda folder: td.save(folder / f"x.{suffix}", value)


def exporter(method, name, version, size):
    table = td.asarray(weights(version, size))
    program = td.jit(lambda x: x * table).trace(td.ShapeDtype((), td.float32))
    return lambda folder: getattr(program, method)(folder / name)


def cacher(version, size):
    return lambda folder: CodeCache(folder).store("key", weights(version, size).tobytes())


#: Each takes a version and a size, and gives a function that writes those contents into a folder.
WRITERS = {
    **{suffix: partial(saver, suffix) for suffix in ("safetensors", "npz", "npy")},
    "dump": partial(exporter, "dump", "program"),
    "onnx": partial(exporter, "export_onnx", "model.onnx"),
    "native": partial(exporter, "export_native", "."),
    "cache": cacher,
}


def kill_after(count, operations=FILE_OPERATIONS):
    """Send this process SIGKILL as soon as it has done that many of these operations."""
    done = itertools.count(1)

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in operations and next(done) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def forked(work):
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return child


def was_killed(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".tally"}


class Trial:
    """A folder with the old files, which killed processes try to replace with the new."""

    def __init__(self, name, size, folder):
        self.folder, self.writers, self.versions = folder, [WRITERS[name](n, size) for n in (1, 2)], []
        for write in self.writers:
            write(folder)
            self.versions.append(contents(folder))
        self.outcomes = Counter()

    def reset(self):
        for name, data in self.versions[0].items():
            (self.folder / name).write_bytes(data)

    def judge(self):
        found, (old, new) = contents(self.folder), self.versions
        files = {name: found.pop(name) for name in old}
        assert all(data in (old[name], new[name]) for name, data in files.items())
        assert len(found) <= len(files), f"These pile up: {list(found)}"
        self.outcomes["old" if files == old else "new" if files == new else "some of each"] += 1
        self.outcomes["partial files"] += bool(found)

    def finish(self):
        """A later process writes as if nothing had happened, and leaves nothing else."""
        self.reset()
        assert not was_killed(forked(partial(self.writers[1], self.folder)))
        assert contents(self.folder) == self.versions[1]
        return self.outcomes


def kill_at_each_step(name, folder):
    trial = Trial(name, 10_000, folder)
    for count in itertools.count(1):
        trial.reset()
        if not was_killed(forked(lambda count=count: (kill_after(count), trial.writers[1](folder)))):
            break
        trial.judge()
    return trial.finish()


def kill_at_random(name, count, folder):
    trial = Trial(name, 1_000_000, folder)
    start = time.perf_counter()
    was_killed(forked(partial(trial.writers[1], folder)))
    seconds = time.perf_counter() - start
    for _ in range(count):
        trial.reset()
        child = forked(lambda: [write(folder) for write in itertools.cycle(trial.writers[::-1])])
        time.sleep(random.uniform(0, 2 * seconds))
        os.kill(child, signal.SIGKILL)
        assert was_killed(child)
        trial.judge()
    return trial.finish()


if __name__ == "__main__":
    way, argument = sys.argv[1:]
    for writer in [argument] if way == "each" else WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            if way == "each":
                print(json.dumps(kill_at_each_step(writer, Path(scratch))))
            else:
                print(writer, json.dumps(kill_at_random(writer, int(argument), Path(scratch))), flush=True)
