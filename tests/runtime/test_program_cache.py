"""Whole programs from the disk: that they are found, and that they are never wrong."""

import gc
import os
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import treadle as td
from tests.fuzz import random_programs
from tests.support.helpers import close, normal, run_python, same
from treadle import nn
from treadle.backends import load_backend
from treadle.backends.cpu.compiler import CpuScheduler
from treadle.backends.cpu.llvm.generator import Generator
from treadle.compiler.fingerprint import Fingerprint
from treadle.core.array import wrap
from treadle.core.convert import as_node
from treadle.primitives.elementwise import Elementwise
from treadle.runtime import notice
from treadle.runtime.code_cache import CodeCache
from treadle.runtime.state import runtime

SCRIPT = """
import sys
result = td.jit(lambda x: td.minimum(x / 3, 2).sum())(td.arange(10))
print(result.dtype, round(result.item(), 3), "treadle.compiler.pipeline" in sys.modules)
"""


@pytest.fixture
def planned(tmp_path):
    """The graphs that have been planned, in a process whose programs go to an empty cache."""
    graphs, plan = [], CpuScheduler.plan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load_backend("cpu").programs, "cache", CodeCache(tmp_path))
        patch.setattr(
            CpuScheduler, "plan", lambda self, graph, options: graphs.append(graph) or plan(self, graph, options)
        )
        runtime.structures.clear()
        yield graphs


def written(source, file="model.py", line=1):
    return eval(compile("\n" * (line - 1) + source, file, "eval"), {"td": td, "np": np})


def test_a_second_process_does_not_even_import_the_compiler(tmp_path):
    runs = [run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["float32 13.0 True", "float32 13.0 False"]
    wide = run_python("td.set_default_dtype(td.float64)" + SCRIPT, TREADLE_CACHE_DIR=str(tmp_path))
    assert wide == "float64 13.0 True"


def test_a_finalizer_can_compile_at_exit_in_a_process_that_has_not(tmp_path):
    last = """
class Last:
    def __del__(self, x=td.arange(3)):
        print((x * x).tolist())
last = Last()
"""
    run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path))
    assert run_python(SCRIPT + last, TREADLE_CACHE_DIR=str(tmp_path)) == "float32 13.0 False\n[0, 1, 4]"


def test_an_interrupt_while_the_compiler_is_imported_leaves_it_whole(tmp_path):
    script = """
    import sys
    def interrupt(event, args, due=[True]):
        if event == "exec" and args[0].co_filename.endswith("ragged.py") and "cpu" in args[0].co_filename and due:
            due.clear()
            raise KeyboardInterrupt
    sys.addaudithook(interrupt)
    for _ in range(2):
        try:
            print(td.sort(td.asarray([2, 1])).tolist())
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(script, TREADLE_CACHE_DIR=str(tmp_path)) == "stopped\n[1, 2]"


@pytest.mark.posix  # Windows does not tell when a file was changed, if its time is set back
def test_an_edit_to_the_compiler_is_seen_even_while_a_process_runs(tmp_path):
    package = shutil.copytree(Path(td.__file__).parent, tmp_path / "src" / "treadle")
    settings = {"TREADLE_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(package.parent)}
    edit = f"""
import os
from pathlib import Path
file = Path({str(package / "compiler" / "pipeline.py")!r})
status = file.stat()
file.write_text(file.read_text() + "# edited")
os.utime(file, (status.st_atime, status.st_mtime))  # as an installer may
"""
    runs = [run_python(script, **settings).split()[-1] for script in (SCRIPT, SCRIPT, edit + SCRIPT, SCRIPT, SCRIPT)]
    assert runs == ["True", "False", "True", "True", "False"]


def test_a_folder_that_cannot_be_written_is_still_read(tmp_path):
    run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path))
    refusing = """
import sys
def refuse(event, args):  # since root may write anywhere
    if event in ("os.utime", "os.mkdir") or (event == "open" and str(args[1])[0] in "wxa"):
        raise PermissionError
sys.addaudithook(refuse)
"""
    other = SCRIPT.replace("x / 3", "x / 9")
    runs = [run_python(refusing + script, TREADLE_CACHE_DIR=str(tmp_path)) for script in (SCRIPT, other, other)]
    assert runs == ["float32 13.0 False", "float32 5.0 True", "float32 5.0 True"]


def test_a_program_whose_code_has_been_evicted_is_compiled_again(tmp_path):
    run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path))
    for path in tmp_path.glob("*.code"):
        if b"\x7fELF" in path.read_bytes():
            path.unlink()
    assert run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path)) == "float32 13.0 True"


def test_every_difference_in_a_function_makes_another_program(planned):
    x = np.float32([[0, 1], [2, 3]])
    sources = [
        "x + 1",
        "x + 2",
        "x - 1",
        "1 - x",
        "x + 0.0",
        "1 / (-x + 0.0)",
        "1 / (-x + -0.0)",
        "x.sum(0)",
        "x.sum(1)",
    ]
    sources += ["x[:1]", "x[1:]", "x.astype('int32')", "x.astype('uint32')", "x @ x.T", "x.T @ x"]
    for _ in range(2):
        for source in sources:
            f = written(f"lambda x: {source}")
            with np.errstate(divide="ignore"):
                same(td.jit(f)(x), f(x))
    assert len(planned) == len(sources)


def test_a_difference_deep_in_a_loop_or_a_kernel_is_seen(planned):
    def f(x, step, shift):
        def body(x_ref, out_ref):
            out_ref[...] = x_ref[...]

        shifted, own = (td.kernel.BlockSpec((2,), at) for at in (lambda i: (i + shift) % 2, lambda i: i))
        x = td.kernel.call(body, td.ShapeDtype((4,), td.int32), grid=2, in_specs=[shifted], out_specs=own)(x)
        return td.fori_loop(0, 3, lambda _, y: td.cond(y[0] < 99, lambda: y + step, lambda: y), x)

    for step, shift in [(1, 0), (2, 0), (1, 1)] * 2:
        found = td.jit(f, static_argnums=(1, 2))(np.arange(4, dtype=np.int32), step, shift)
        assert found.tolist() == (np.roll(np.arange(4), 2 * shift) + 3 * step).tolist()
    assert len(planned) == 3


def test_the_options_and_the_machine_are_in_the_key(planned):
    backend, x = load_backend("cpu"), normal(40, 8)
    budget = td.SublinearMemoryConfig(budget=1 << 20)
    other = td.Stream(td.cpu, backend.for_machine(replace(backend.machine, vector_bytes=16)))
    cases = [({}, None), ({"sublinear_memory_config": budget}, None), ({"dynamic": True}, None), ({}, other)]
    for options, stream in cases * 2:
        with td.stream(stream):
            close(td.jit(lambda x: td.tanh(x).sum(0), **options)(x), np.tanh(x).sum(0), 1e-5)
    assert len(planned) == len(cases)


def test_what_a_trace_has_assumed_of_its_sizes_is_in_the_key(planned):
    def f(x, least):
        return x[td.asarray(np.int32(0)) + 49] if x.shape[0] >= least else x[0]

    graphs = [td.jit(f, static_argnums=1, dynamic=True).trace(np.ones(64), n)._closure.graph for n in (2, 2, 50)]
    assert [Fingerprint(graph).digest == Fingerprint(graphs[0]).digest for graph in graphs] == [True, True, False]


@pytest.mark.parametrize("dynamic", [False, True])
def test_errors_and_profiles_name_the_lines_of_the_present_run(planned, dynamic):
    for file, line in (("first.py", 3), ("second.py", 70)):
        source = "lambda x, i: (x[i],\ntd.linalg.cholesky(x))"
        f = td.jit(written(source, file, line), dynamic=dynamic and {1: 0})
        with pytest.raises(IndexError, match=rf"7 is out of range.*\({file}:{line}, in jit"):
            td.eval(f(np.eye(3), np.int32([0, 7])))
        with pytest.raises(np.linalg.LinAlgError, match=rf"\({file}:{line + 1}, in jit"):
            td.eval(f(-np.eye(3), np.int32([0, 1])))
    assert len(planned) == 1
    assert "second.py:70" in f.trace(np.eye(3), np.int32([0, 1])).explain()
    profiled = td.jit(written(source, "third.py"), profiling=True)
    profiled(np.eye(3), np.int32([0, 1]))
    assert {x[:8] for row in profiled.get_profile()["profiler"] for x in row["sources"]} == {"third.py"}


def test_a_lazy_failure_spoils_only_what_depends_on_it(planned):
    for _ in range(2):
        runtime.structures.clear()
        x, index = td.asarray(np.float32([1, 2])), td.asarray(np.int32([5]))
        bad, good = x[index] + 1, x * 3
        with pytest.raises(IndexError, match=os.path.basename(__file__)):
            td.eval(bad, good)
        assert good.tolist() == [3, 6]
    assert len(planned) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_host_steps_come_back(planned, capsys, dynamic):
    def f(x):
        td.debug_print("sum {}", x.sum())
        return td.linalg.svdvals(x), td.linalg.eigvalsh(x)

    x = np.diag(np.arange(40.0))
    for _ in range(2):
        close(td.jit(f, dynamic=dynamic)(x), [np.arange(40)[::-1], np.arange(40)])
    assert (capsys.readouterr().out, len(planned)) == ("sum 780.0\n" * 2, 1)


def test_packed_weights_are_shared_with_a_program_from_the_cache(planned):
    layer, x = nn.Linear(256, 256), normal(200, 256)
    first, second = (td.jit(layer).trace(x) for _ in range(2))
    runtime.structures.clear(), td.eval(layer.parameters()), planned.clear()
    for program in (first, second):
        close(program(x), x @ layer.weight.numpy().T + layer.bias.numpy(), 1e-4)
    assert first._executable.prologues == second._executable.prologues != [] and len(planned) == 2


def test_a_primitive_of_the_users_is_never_kept(planned):
    for factor in (2, 3):
        op = Elementwise("neg", None, lambda x, factor=factor: x * factor, None)
        assert td.jit(lambda x, op=op: wrap(op(as_node(x))))(np.float32([5])).item() == 5 * factor


def test_random_programs_agree_when_they_come_from_the_cache(planned):
    for _ in range(2):
        planned.clear()
        runtime.structures.clear()
        for seed in range(2000, 2025):
            random_programs.check(seed)


def test_no_thread_waits_for_the_compilation_of_another(monkeypatch):
    began, may_end, object_code = threading.Event(), threading.Event(), Generator.object_code

    def stalling(*args):
        if threading.current_thread() is slow:
            began.set()
            assert may_end.wait(60)
        return object_code(*args)

    linker = load_backend("cpu").linker
    monkeypatch.setattr(Generator, "object_code", stalling)
    monkeypatch.setattr(linker, "cache", CodeCache(None))
    slow = threading.Thread(target=lambda: td.jit(lambda x: x // 918_273)(np.arange(5000)).numpy())
    slow.start()
    try:
        before = began.wait(60) and linker.compiled
        assert (td.asarray(np.uint16([1])) + 1).item() == 2
        assert td.jit(lambda x: x // 372_819)(np.full(5000, 372_819)).sum().item() == 5000
        assert linker.compiled > before and slow.is_alive()
    finally:
        may_end.set()
        slow.join()


@pytest.mark.parametrize(("is_enabled", "thresholds"), [(True, (900, 7, 3)), (False, (0, 5, 5))])
def test_the_collectors_settings_are_left_as_they_were(planned, is_enabled, thresholds):
    usual = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds), is_enabled or gc.disable()
        td.eval(td.jit(td.sin)(np.ones(3)))
        assert (gc.isenabled(), gc.get_threshold(), len(planned)) == (is_enabled, thresholds, 1)
    finally:
        gc.set_threshold(*usual), gc.enable()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compilation_says_so_once_on_a_terminal(monkeypatch, capsys, is_terminal):
    plan = CpuScheduler.plan

    def slowly(*args):
        for thread in threading.enumerate():
            if thread.name == "treadle-notice":
                thread.join()
        return plan(*args)

    monkeypatch.setattr(CpuScheduler, "plan", slowly)
    monkeypatch.setattr(notice, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(notice, "_unsaid", ["compiling"])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    td.eval(td.jit(td.sin)(np.ones(3)), td.jit(td.cos)(np.ones(3)))
    assert capsys.readouterr().err == "compiling\n" * is_terminal
