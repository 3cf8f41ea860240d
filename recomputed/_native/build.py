"""Builds the native path against the installed torch, once, and loads it.

torch's own builder is not used: it needs ninja, and the lock that a killed build leaves hangs the next one.
"""

from __future__ import annotations

import contextlib
import enum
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
import warnings
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch

from recomputed._compat.settings import Settings
from recomputed._graph import rows
from recomputed._native import trust

_log = logging.getLogger("recomputed")

_NAME = "recomputed_native"
_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_ON, _OFF = ("", "1", "true", "on", "yes"), ("0", "false", "off", "no")
_ONLY_OWNER_WRITES = 0o755
_GET_A_COMPILER = (
    "Install a C++20 compiler and Python's headers (on Debian, g++ and python3-dev; on macOS, run "
    "xcode-select --install), or name a compiler in CXX."
)


class _Unavailable(Exception):
    """Its message has the cause and the remedy."""


def load() -> Any:
    """The extension module, or `None` if it is switched off or cannot be had."""
    typed = os.environ.get("RECOMPUTED_NATIVE", "")
    setting = typed.strip().lower()
    if setting in _OFF:
        return None
    if setting not in _ON:
        raise ValueError(f"RECOMPUTED_NATIVE={typed!r} is neither on nor off. Set it to 1 or 0.")
    module, failures = _load_once()
    if failures:
        warnings.warn(
            "The native path is not available, so steps run in Python, exactly but more slowly. "
            f"{failures.pop()} RECOMPUTED_NATIVE=0 silences this.",
            RuntimeWarning,
            stacklevel=3,
        )
    return module


@functools.cache
def _load_once() -> tuple[Any, list[str]]:
    folder = _cache_folder()
    try:
        _check_private(folder)
        library = _whole_library(folder) or _build_once(folder)
        _check_private(folder, library)
        module = _import(library)
        Settings.version = module.settings_version
        return module, []
    except _Unavailable as failure:
        return None, [str(failure)]
    # filelock raises the second on a file system without locks.
    except (OSError, NotImplementedError) as error:
        remedy = "Set RECOMPUTED_CACHE_DIR to a directory where you can write and lock files."
        return None, [f"The cache in {folder} cannot be used: {error}\n{remedy}"]


def _check_private(folder: Path, *files: Path) -> None:
    if (path := trust.writable_by_others(folder, *files)) is not None:
        raise _Unavailable(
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
        raise _Unavailable(
            f"Its library does not load: {error}\nDelete {library.parent} to have it built again. If that "
            "does not help, name in CXX a compiler that suits this Python's C++ runtime, or set "
            "RECOMPUTED_CACHE_DIR to a file system that is not mounted noexec."
        ) from error
    return module


def _cache_folder() -> Path:
    # This file counts too, since it has the compiler's options.
    sources = [
        path.read_bytes() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cpp", ".py")
    ]
    identity = (
        *sources,
        _enums(),
        torch.__version__,
        torch.version.git_version,
        sys.version,
        _TORCH,
        _SUFFIX,
    )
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
        _log.warning("recomputed: building its native path for torch %s, once", torch.__version__)
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as scratch:
            try:
                library = compile_in(Path(scratch), "-O1")
            except subprocess.CalledProcessError as error:
                raise _explain(error, folder / "build.log") from error
            library.chmod(library.stat().st_mode & _ONLY_OWNER_WRITES)
            return library.replace(folder / _name_for(library))


def _explain(error: subprocess.CalledProcessError, log: Path) -> _Unavailable:
    log.write_text(f"{shlex.join(error.cmd)}\n{error.stderr}", encoding="utf-8")
    lines = error.stderr.strip().splitlines() or [f"the compiler ended with status {error.returncode}"]
    cause = next((line for line in lines if "error:" in line), lines[-1])
    return _Unavailable(
        f"The build failed: {cause}\n{_GET_A_COMPILER} If you have both, this release may not support torch "
        f"{torch.__version__}. The compiler's output is in {log}."
    )


def _compiler() -> list[str]:
    typed = os.environ.get("CXX", "").strip() or "c++"
    try:
        # A path may have spaces in it, and so may a command such as `ccache g++`.
        program, *options = [typed] if shutil.which(typed) else shlex.split(typed)
    except ValueError as error:
        raise _Unavailable(f"CXX={typed!r} is not a command: {error}\n{_GET_A_COMPILER}") from error
    program = os.path.expanduser(program)
    if not shutil.which(program):
        raise _Unavailable(f"There is no compiler {program!r}.\n{_GET_A_COMPILER}")
    return [program, *options]


def compile_in(folder: Path, *options: str) -> Path:
    """A failure raises `CalledProcessError`, with the compiler's output as a note."""
    (folder / "rows.h").write_text(_enums())
    headers = (_TORCH / "include", _TORCH / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    command = [
        *_compiler(),
        *("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", *options),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{folder}", *(f"-isystem{path}" for path in headers)),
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
        raise _Unavailable(f"The compiler does not start: {error}\n{_GET_A_COMPILER}") from error
    return folder / "library"


def _enums() -> str:
    kinds: list[Any] = [kind for kind in vars(rows).values() if isinstance(kind, enum.EnumType)]
    return "#include <cstdint>\n" + "".join(
        f"namespace recomputed::{kind.__name__} {{ constexpr int64_t {name} = {int(member)}; }}\n"
        for kind in kinds
        for name, member in kind.__members__.items()
    )
