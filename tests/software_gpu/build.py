"""Builds the software GPU's two libraries against the installed torch, once for each state of their sources.

torch is not imported: that would take longer than many programs that run on the device.
"""

import hashlib
import importlib.metadata
import os
import shlex
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

_HERE = Path(__file__).resolve().parent
_OPTIONS = ("-std=c++20", "-O1", "-DNDEBUG", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC")


class BuildError(Exception):
    """Its message has the cause and the remedy."""


def runtime():
    """The library that is preloaded. torch also opens it under the names of the driver and of NVML."""
    sources = [path for path in sorted(_HERE.glob("*.cpp")) if path.name != "kernels.cpp"]
    return _built(
        "libnvidia-ml.so.1", [*sources, *sorted(_HERE.glob("*.h"))], "-Wl,-soname,libcuda.so.1", "-ldl"
    )


def kernels():
    """The library that is loaded after torch."""
    libraries = (f"-L{_packages() / 'torch/lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda")
    return _built("kernels.so", [_HERE / "kernels.cpp", _HERE / "runtime.h"], *libraries)


def _packages():
    found = [Path(each.locate_file("")) for each in importlib.metadata.distributions(name="torch")]
    if not found or not all(
        (found[0] / part).exists() for part in ("torch/lib/libtorch_cuda.so", "nvidia/cu13")
    ):
        raise BuildError(
            f"The software GPU needs Linux and a torch built for CUDA 13, and {sys.executable} has none. "
            "`.ci/cuda` installs one in .venv-cuda."
        )
    return found[0]


def _built(name, files, *linking):
    packages = _packages()
    # The runtime's wheel lacks the `crt` folder of headers, which Triton's has.
    headers = ("torch/include", "nvidia/cu13/include", "triton/backends/nvidia/include")
    options = [*_OPTIONS, *(f"-isystem{packages / folder}" for folder in headers), *linking]
    identity = [path.read_bytes() for path in files], options, importlib.metadata.version("torch")
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    library = platformdirs.user_cache_path("recomputed-software-gpu") / digest / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_name("lock")):
        if not library.exists():
            print(f"software GPU: building {name}, once", file=sys.stderr)
            partial = library.with_name("partial")
            _compile(*(path for path in files if path.suffix == ".cpp"), *options, "-o", partial)
            partial.replace(library)
    return library


def _compile(*arguments):
    compiler = os.environ.get("CXX") or "c++"
    try:
        subprocess.run([*shlex.split(compiler), *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(
            f"The software GPU did not build with {compiler!r}. It needs a C++20 compiler: install g++, or "
            "name one in CXX."
        ) from error
