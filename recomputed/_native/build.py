"""Builds the engine against the installed torch, once, and loads it.

torch's own builder is not used: it needs ninja, and the lock that a killed build leaves hangs the next one.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch

from recomputed._native import trust

_log = logging.getLogger("recomputed")

_NAME = "recomputed_native"
_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_ONLY_OWNER_WRITES = 0o755
#: By a package manager that may be on the path.
_INSTALL_COMMANDS = {
    "apt-get": "apt-get install -y g++ python3-dev",
    "dnf": "dnf install -y gcc-c++ python3-devel",
    "apk": "apk add g++ python3-dev",
    "zypper": "zypper install -y gcc-c++ python3-devel",
    "pacman": "pacman -S gcc",
    "xcode-select": "xcode-select --install",
    "conda": "conda install -y -c conda-forge cxx-compiler",
}


class BuildError(RuntimeError):
    """Its message has the cause and the remedy."""

    def __str__(self) -> str:
        return f"RecomputeScheduler cannot load its engine. {self.args[0]}"


def _get_a_compiler() -> str:
    manager = next(filter(shutil.which, _INSTALL_COMMANDS), "apt-get")
    return (
        f"Install a C++20 compiler and Python's headers with `{_INSTALL_COMMANDS[manager]}`, or name a "
        "compiler in CXX. To need none at run time, run `python -m recomputed build` where there is one."
    )


@functools.cache
def load() -> Any:
    """The extension module."""
    folder = _cache_folder()
    try:
        _check_private(folder)
        library = _whole_library(folder) or _build_once(folder)
        _check_private(folder, library)
        return _import(library)
    # filelock raises the second on a file system without locks.
    except (OSError, NotImplementedError) as error:
        remedy = "Set RECOMPUTED_CACHE_DIR to a directory where you can write and lock files."
        raise BuildError(f"The cache in {folder} cannot be used: {error}\n{remedy}") from None


def is_loaded() -> bool:
    return load.cache_info().currsize > 0


def main(argv: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="python -m recomputed build",
        description="Compile the scheduler's engine for the installed torch now, so that later runs need no "
        "compiler. It goes to RECOMPUTED_CACHE_DIR, or else to your cache directory.",
    ).parse_args(argv)
    try:
        print(f"The engine for torch {torch.__version__} is in {load().__file__}")
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _check_private(folder: Path, *files: Path) -> None:
    if (path := trust.writable_by_others(folder, *files)) is not None:
        raise BuildError(
            f"Another user can write to {path}, and so could replace the compiled library.\nSet "
            "RECOMPUTED_CACHE_DIR to a directory that only you can write, or if that one is yours, run "
            f"chmod go-w {shlex.quote(str(path))}."
        )


def _import(library: Path) -> Any:
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"Its library does not load: {error}\nDelete {library.parent} to have it built again. If that "
            "does not help, name in CXX a compiler that suits this Python's C++ runtime, or set "
            "RECOMPUTED_CACHE_DIR to a file system that is not mounted noexec."
        ) from error
    return module


def _cache_folder() -> Path:
    # This file counts too, since it has the compiler's options.
    paths = [Path(__file__), *sorted(path for path in _SOURCES.rglob("*") if path.suffix in (".h", ".cpp"))]
    sources = [path.read_bytes() for path in paths]
    identity = *sources, torch.__version__, torch.version.git_version, sys.version, _TORCH, _SUFFIX
    cache = os.environ.get("RECOMPUTED_CACHE_DIR") or platformdirs.user_cache_dir("recomputed")
    return Path(os.path.realpath(Path(os.path.expanduser(cache), _digest(repr(identity).encode()))))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _name_for(library: Path) -> str:
    return f"{_NAME}-{_digest(library.read_bytes())}{_SUFFIX}"


def _whole_library(folder: Path) -> Path | None:
    """Loading a truncated library kills the process with SIGBUS, so its name has a digest of its bytes."""
    for library in folder.glob(f"{_NAME}-*"):
        # Another rank may be deleting a damaged one.
        with contextlib.suppress(FileNotFoundError):
            if library.name == _name_for(library):
                return library
    return None


def _build_once(folder: Path) -> Path:
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir(mode=_ONLY_OWNER_WRITES, exist_ok=True)
    _check_private(folder)  # In /tmp, someone else may have made it first.
    # The system releases this lock when its holder dies, and the library appears only once it is whole.
    with filelock.FileLock(folder / "lock"):
        if library := _whole_library(folder):
            return library
        for damaged in folder.glob(f"{_NAME}-*"):
            damaged.unlink()
        for leftover in folder.glob("building-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        _compiler()  # Without one, there is no progress to announce.
        _log.warning("recomputed: building its engine for torch %s, once", torch.__version__)
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as scratch:
            try:
                library = compile_in(Path(scratch), "-O2")
            except subprocess.CalledProcessError as error:
                raise _explain(error, folder / "build.log") from error
            library.chmod(library.stat().st_mode & _ONLY_OWNER_WRITES)
            return library.replace(folder / _name_for(library))


def _explain(error: subprocess.CalledProcessError, log: Path) -> BuildError:
    log.write_text(f"{shlex.join(error.cmd)}\n{error.stderr}", encoding="utf-8")
    lines = error.stderr.strip().splitlines() or [f"the compiler ended with status {error.returncode}"]
    cause = next((line for line in lines if "error:" in line), lines[-1])
    return BuildError(
        f"The build failed: {cause}\n{_get_a_compiler()} If you have both, this release may not "
        f"support torch {torch.__version__}. The compiler's output is in {log}."
    )


def _compiler() -> list[str]:
    typed = os.environ.get("CXX", "").strip() or "c++"
    try:
        # A path may have spaces in it, and so may a command such as `ccache g++`.
        program, *options = [typed] if shutil.which(typed) else shlex.split(typed)
    except ValueError as error:
        raise BuildError(f"CXX={typed!r} is not a command: {error}\n{_get_a_compiler()}") from error
    program = os.path.expanduser(program)
    if not shutil.which(program):
        raise BuildError(f"There is no compiler {program!r}.\n{_get_a_compiler()}")
    return [program, *options]


def compile_in(folder: Path, *options: str) -> Path:
    """A failure raises `CalledProcessError`, with the compiler's output as a note."""
    headers = (_TORCH / "include", _TORCH / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    command = [
        *_compiler(),
        *("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", *options),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{path}" for path in headers),
        *(str(_SOURCES / "module.cpp"), "-o", str(folder / "library")),
        *(f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        # Python's own symbols come from the interpreter, which Apple's linker has to be told.
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except subprocess.CalledProcessError as error:
        error.add_note(error.stderr)
        raise
    except OSError as error:
        raise BuildError(f"The compiler does not start: {error}\n{_get_a_compiler()}") from error
    return folder / "library"
