"""Compares this machine's draws with Windows's, under Wine, and with Arm's, under QEMU.

It needs Linux on x86-64 with AVX2. Each platform's Python is installed in .env-platforms.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib

from tests.digests import differences, digests
from tests.models import ROOT

FOLDER = (ROOT / ".env-platforms").resolve()
PYTHON = "3.11"  # Later ones make a WMI query that can abort Wine.
NEEDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def find(*programs, advice):
    """The path of the first of these programs that is installed."""
    return next(filter(None, map(shutil.which, programs)), None) or sys.exit(advice)


def output(command, **variables):
    """What a command prints. Wine's Python needs pipes, and no standard input."""
    done = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT,
        stdin=subprocess.DEVNULL, capture_output=True, text=True,
    )  # fmt: skip
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def install(subdirectory, wheels, *extras, **variables):
    """A folder with another platform's Python, and with our dependencies in its `packages`."""
    prefix, wanted = FOLDER / subdirectory, json.dumps([PYTHON, extras, NEEDS])
    stamp = prefix / "installed.json"
    if stamp.exists() and stamp.read_text() == wanted:
        return prefix
    print(f"Installing Python for {subdirectory} in {prefix}", flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    conda = find("micromamba", "mamba", "conda", advice="Install micromamba, mamba or conda.")
    create = [conda, "create", "--yes", "--prefix", prefix, "--override-channels"]
    # Without pip no package is noarch, whose installation would run the foreign Python.
    output(
        [*create, "--channel", "conda-forge", f"python={PYTHON}", *extras],
        CONDA_SUBDIR=subdirectory, CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY="false", **variables,
    )  # fmt: skip
    # Unlike pip, uv picks the dependencies of dependencies for the platform that it is given.
    output([sys.executable, "-m", "pip", "install", "--upgrade", "--target", FOLDER / "uv", "uv"])
    output([
        FOLDER / "uv/bin/uv", "pip", "install", "--python", sys.executable, "--only-binary=:all:",
        "--target", prefix / "packages", "--python-platform", wheels, "--python-version", PYTHON,
        *NEEDS,
    ])  # fmt: skip
    stamp.write_text(wanted)
    return prefix


def windows(cpu, features):
    """The command that starts Windows's Python, and its variables."""
    wine = find("wine", advice="Wine is missing. On Debian, install wine and wine64.")
    prefix = install("win-64", "x86_64-pc-windows-msvc")
    variables = {
        "WINEPREFIX": str(FOLDER / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's own C library, and no offer to download Mono or Gecko.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
        "PYTHONPATH": f"Z:{prefix / 'packages'}",
        "NUMBA_CACHE_DIR": f"Z:{prefix / 'kernels' / cpu}",
        "NUMBA_CPU_NAME": cpu,
        "NUMBA_CPU_FEATURES": features,
    }
    output([wine, "winecfg", "-v", "win10"], **variables)
    return [wine, prefix / "python.exe"], variables


def arm():
    """The command that starts Arm Linux's Python, and its variables."""
    advice = "QEMU is missing. On Debian, install qemu-user."
    qemu = find("qemu-aarch64", "qemu-aarch64-static", advice=advice)
    prefix = install(
        "linux-aarch64", "aarch64-manylinux_2_28", "libstdcxx", "sysroot_linux-aarch64=2.28",
        CONDA_OVERRIDE_GLIBC="2.28",
    )  # fmt: skip
    system = prefix / "aarch64-conda-linux-gnu/sysroot"
    command = [qemu, "-L", system, "-E", f"LD_LIBRARY_PATH={prefix / 'lib'}", prefix / "bin/python"]
    return command, {
        "PYTHONPATH": str(prefix / "packages"),
        "NUMBA_CACHE_DIR": str(prefix / "kernels"),
    }


PLATFORMS = {
    "windows-avx2": lambda: windows("haswell", "+avx,+avx2,+fma"),
    "windows-sse2": lambda: windows("generic", ""),
    "linux-arm": arm,
}


def main():
    parser = argparse.ArgumentParser(prog="./run platforms", description=__doc__)
    parser.add_argument("names", nargs="*", choices=PLATFORMS, help="all of them by default")
    pythons = {name: PLATFORMS[name]() for name in parser.parse_args().names or PLATFORMS}
    here, failed = digests(threads=2), False
    for name, (python, variables) in pythons.items():
        print(f"{name}: ", end="", flush=True)
        try:
            there = json.loads(output([*python, "-m", "tests.digests", "2"], **variables))
            problem = differences(here, there)
        except RuntimeError as error:
            problem = str(error)
        print(problem or f"all {len(here)} digests are this machine's", flush=True)
        failed |= bool(problem)
    sys.exit(failed)


if __name__ == "__main__":
    main()
