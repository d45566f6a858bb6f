"""Every routine runs here, and compiles and links for the systems that cannot be run."""

import shutil
import subprocess

import pytest

import treadle as td
from tests.support.helpers import assert_agree, on_threads
from tests.support.native_programs import expected_of
from tests.support.tour import TOUR
from treadle.backends.cpu.llvm.generator import Generator
from treadle.backends.cpu.llvm.target import named_target
from treadle.backends.cpu.runtime.native_queue import runtime_module

C_LIBRARY = ["memcpy", "memset", "sin", "cos", "fmod"]
PTHREADS = ["mutex_init", "mutex_lock", "mutex_unlock", "cond_init", "cond_broadcast", "cond_wait", "cond_timedwait"]
LIBSYSTEM = [*C_LIBRARY, "bzero", "__bzero", "__sincos_stret", "__chkstk_darwin", "sched_yield", "clock_gettime"]
LIBSYSTEM += [f"pthread_{name}" for name in PTHREADS]


@pytest.mark.parametrize("name", TOUR)
def test_on_this_machine(name):
    function, inputs = TOUR[name]
    with on_threads(2):
        found = [y.numpy() for y in td.tree.leaves(td.jit(function)(*inputs))]
    for pair in zip(found, expected_of(function, *inputs), strict=True):
        assert_agree(*pair, 1e-12 if pair[0].dtype == td.float64 else 1e-5, name)


def exported(folder, target):
    """The object files of the whole tour."""
    for number, (function, inputs) in enumerate(TOUR.values()):
        td.jit(function).trace(*inputs).export_native(folder, f"tour{number}", target=target)
    return sorted(folder.glob("*.o"))


def link(flavor, *arguments):
    if not shutil.which("lld"):
        pytest.skip("needs lld")
    done = subprocess.run(["lld", "-flavor", flavor, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.posix
@pytest.mark.parametrize(("target", "architecture"), [("aarch64-macos", "arm64"), ("x86_64-apple-darwin", "x86_64")])
@pytest.mark.slow
def test_macos_needs_only_libsystem(target, architecture, tmp_path):
    processor = named_target(target)
    runtime = str(runtime_module(processor))
    assert "@clock_gettime(i32 8," in runtime  # CLOCK_UPTIME_RAW, as in Python's `perf_counter`
    (tmp_path / "runtime.o").write_bytes(Generator(processor).object_code([runtime]))
    (stub := tmp_path / "libSystem.tbd").write_text(
        f"--- !tapi-tbd\ntbd-version: 4\ntargets: [ {architecture}-macos ]\ninstall-name: /usr/lib/libSystem.B.dylib\n"
        f"exports:\n  - targets: [ {architecture}-macos ]\n"
        f"    symbols: [ dyld_stub_binder, {', '.join(f'_{name}' for name in LIBSYSTEM)} ]\n...\n"
    )
    options = ["-dylib", "-arch", architecture, "-platform_version", "macos", "11.0", "11.0"]
    link("darwin", *options, *exported(tmp_path, target), stub, "-o", tmp_path / "tour.dylib")


@pytest.mark.posix
@pytest.mark.slow
def test_windows_needs_only_its_c_runtime(tmp_path):
    for library, names in {"ucrtbase": [*C_LIBRARY, "_fltused"], "kernel32": ["SwitchToThread", "__chkstk"]}.items():
        (tmp_path / f"{library}.def").write_text("\n".join([f"LIBRARY {library}.dll", "EXPORTS", *names]))
        link("link", "/machine:x64", f"/def:{tmp_path / library}.def", f"/out:{tmp_path / library}.lib")
    files = [*exported(tmp_path, "x86_64-windows"), *tmp_path.glob("*.lib")]
    link("link", "/dll", "/noentry", "/opt:noref", "/export:tour0_run", f"/out:{tmp_path / 'tour.dll'}", *files)
