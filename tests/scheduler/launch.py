"""Starts a job in a process of its own, with malloc as users have it."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run(*arguments, module="tests.scheduler.jobs", **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, **options)


def result_of(*arguments, **options):
    finished = run(*arguments, **options)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)
