"""Run Python for Windows under wine, or for aarch64 Linux under qemu: `python tools/emulate.py windows -m pytest`.

The first run makes that Python's environment, in `.venv-windows` or `.venv-arm`. It needs `micromamba`, and Debian's
`wine` and `wine64`, or `qemu-user` and `libc6-arm64-cross`.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSION = "3.12"
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
PACKAGES += ["pytest", "pytest-xdist", "colorama", "cloudpickle", "scipy", "mpmath", "hypothesis", "matplotlib"]
PACKAGES += ["safetensors==0.4.2"]  # later ones need a library that wine 8 lacks
#: These describe the host's processor, or would have each process compile every module again.
NOT_PASSED_ON = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"}

ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
#: LLVM reads the processor from this file, which qemu would take from the host.
NEOVERSE_N1 = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU part\t: 0xd0c
"""


def create(home: Path, platform: str, wheels: list[str], packages: Path) -> None:
    """An environment that can import this checkout's Treadle."""
    conda = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--platform", platform]
    subprocess.run([*conda, "--prefix", home, f"python={VERSION}"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
    options = ["--upgrade", "--only-binary", ":all:", "--no-compile", "--python-version", VERSION, "--target", packages]
    subprocess.run([*pip, *options, *(f"--platform={tag}" for tag in wheels), *PACKAGES], check=True)
    (packages / "treadle.pth").write_text(os.path.relpath(ROOT / "src", packages))


def windows(home: Path, is_new: bool) -> tuple[list[str | Path], dict[str, str]]:
    settings = {"WINEPREFIX": str(home / "wine"), "WINEDEBUG": "-all"}
    if is_new:
        create(home, "win-64", ["win_amd64"], home / "Lib" / "site-packages")
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | settings, check=True)
    # Microsoft's C runtime comes with that Python. Wine can use it only once its prefix is made. Its WMI, which
    # `platform.uname` would ask, crashes, and its debugger would wait for a person.
    return ["wine", home / "python.exe"], settings | {"WINEDLLOVERRIDES": "ucrtbase=n;wbemprox,winedbg.exe=d"}


def arm(home: Path, is_new: bool) -> tuple[list[str | Path], dict[str, str]]:
    """Python takes a script for its executable, so that the processes which it starts are emulated too."""
    script, root = home / "bin" / "emulated-python", home / "root"
    if is_new:
        tags = ["manylinux_2_28_aarch64", "manylinux2014_aarch64"]
        create(home, "linux-aarch64", tags, home / "lib" / f"python{VERSION}" / "site-packages")
        (root / "proc").mkdir(parents=True)
        (root / "proc" / "cpuinfo").write_text(NEOVERSE_N1)
        (root / "lib").symlink_to(ARM_LIBRARIES / "lib")
        words = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, "-0", script, home / "bin" / f"python{VERSION}"]
        script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        script.chmod(0o755)
    return [script], {}


SYSTEMS = {"windows": (windows, "wine"), "arm": (arm, "qemu-aarch64")}


def main(system: str, *arguments: str) -> int:
    launcher, emulator = SYSTEMS[system]
    home = ROOT / f".venv-{system}"
    stamp, wanted = home / "made-from", repr((ROOT, VERSION, PACKAGES))
    is_new = not stamp.exists() or stamp.read_text() != wanted
    if missing := [tool for tool in (emulator, *["micromamba"] * is_new) if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    if is_new:
        shutil.rmtree(home, ignore_errors=True)
    command, settings = launcher(home, is_new)
    stamp.write_text(wanted)
    environment = {name: value for name, value in os.environ.items() if name not in NOT_PASSED_ON} | settings
    # Wine cannot use every kind of file as a standard stream, but it can use a pipe.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, *arguments], env=environment, **streams) as process:
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] and sys.argv[1] in SYSTEMS else __doc__)
