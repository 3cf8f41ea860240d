"""Runs Python on the software GPU, children included: `python -m tests.software_gpu script.py`."""

import os
import sys
from pathlib import Path

from tests.software_gpu import build

HERE = Path(__file__).resolve().parent


def prepend(variable, *paths):
    os.environ[variable] = os.pathsep.join(filter(None, (*map(str, paths), os.environ.get(variable))))


try:
    runtime, kernels = build.runtime(), build.kernels()
except build.BuildError as error:
    sys.exit(str(error))
prepend("LD_PRELOAD", runtime)
prepend("LD_LIBRARY_PATH", runtime.parent)
prepend("PYTHONPATH", HERE / "startup", HERE.parents[1])
os.environ["SOFTWARE_GPU_KERNELS"] = str(kernels)
os.environ.setdefault("PYTHONFAULTHANDLER", "1")
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
