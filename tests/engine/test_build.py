"""The first use builds the library, and whatever goes wrong with that is explained.

Each rank is a process of its own. Its compiler is a script that copies the library that the suite has built.
"""

import contextlib
import ctypes
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import filelock
import pytest
import torch

from recomputed._native import build, trust
from tests.models import Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.support import assert_exact, scheduler_with

ROOT = Path(__file__).parents[2]
PROGRESS = f"recomputed: building its engine for torch {torch.__version__}, once\n"
HANG_SECONDS = 120

# The server has imported torch, which takes seconds, and has not loaded the library.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


class Result(NamedTuple):
    error: str | None
    printed: str


BUILT, CACHED = Result(None, PROGRESS), Result(None, "")


def run_rank(environment, output, parent, prepare):
    """Trains, and compares every step with the plain one."""
    os.environ.update(environment)
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare(parent)
    scheduler = scheduler_with()
    try:
        assert_exact(Stack(2), train(16), scheduler)
    except RuntimeError as error:
        assert_clean(scheduler)
        parent.send(str(error))
    else:
        parent.send(None)


def announce_the_lock(parent):
    make_lock = filelock.FileLock

    def announce(path):
        parent.send("found no library")
        return make_lock(path)

    filelock.FileLock = announce


def lose_file_locks(parent):
    filelock.FileLock = mock.Mock(side_effect=NotImplementedError("no flock"))


def obey_permissions(parent):
    """root writes in a read-only directory, until it gives up its capabilities."""
    if os.geteuid() == 0:
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0


class Rank:
    def __init__(self, environment, output, prepare):
        self.output = output
        self.pipe, theirs = PROCESSES.Pipe(duplex=False)
        self.process = PROCESSES.Process(target=run_rank, args=(environment, output, theirs, prepare))
        with theirs:
            self.process.start()

    def receive(self):
        assert self.pipe.poll(HANG_SECONDS), "the rank hangs"
        with contextlib.suppress(EOFError):
            return self.pipe.recv()
        self.process.join()
        pytest.fail(f"the rank ended with status {self.process.exitcode}\n{self.output.read_text()}")

    def result(self):
        error = self.receive()
        self.process.join()
        assert self.process.exitcode == 0
        return Result(error, self.output.read_text())

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Machine:
    """An empty cache, and a compiler that works."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.cache, self.compiler, self.calls = folder / "cache", folder / "c++", folder / "calls"
        self.calls.touch()
        self.ranks = 0
        self.set_compiler('cp "$library" "$output"')

    def set_compiler(self, commands):
        # Replaced and not overwritten, since a shell may still be reading the old one.
        self.compiler.unlink(missing_ok=True)
        self.compiler.write_text(
            f"#!/bin/sh\ncd {shlex.quote(str(self.folder))}\nlibrary={shlex.quote(build.load().__file__)}\n"
            f'echo "$@" >> calls\nwhile [ "$1" != -o ]; do shift; done\noutput=$2\n{commands}\n'
        )
        self.compiler.chmod(0o755)

    @contextlib.contextmanager
    def rank_held_in_the_compiler(self):
        """Half of the library is written, and the compiler goes on when the block ends."""
        os.mkfifo(self.folder / "gate")
        self.set_compiler('head -c 50000 "$library" > "$output"; cat gate; cp "$library" "$output"')
        rank = self.start()
        # Opening waits for the compiler to read, and closing ends its read.
        with open(self.folder / "gate", "w"):
            self.set_compiler('cp "$library" "$output"')
            yield rank

    def start(self, prepare=None, **environment):
        defaults = {
            "RECOMPUTED_CACHE_DIR": str(self.cache),
            "CXX": str(self.compiler),
        }
        self.ranks += 1
        rank = Rank(defaults | environment, self.folder / f"output-{self.ranks}", prepare)
        self.cleanup.callback(rank.kill)
        return rank

    def run(self, prepare=None, **environment):
        return self.start(prepare, **environment).result()

    def builds(self):
        return self.calls.read_text().splitlines()

    def library(self):
        """It is all that a build leaves, but for the lock."""
        (library,) = (path for path in self.cache.glob("*/*") if path.name != "lock")
        return library

    def make_cache_read_only(self):
        for path in (self.cache, *self.cache.rglob("*")):
            self.cleanup.callback(path.chmod, 0o755)
            path.chmod(0o555)


@pytest.fixture
def machine(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Machine(tmp_path, cleanup)


def error_of(result):
    assert result.error.startswith("RecomputeScheduler cannot load its engine.")
    return result.error


def test_the_first_use_prints_one_line_and_later_ones_need_no_compiler(machine):
    assert machine.run() == BUILT
    machine.compiler.unlink()
    assert machine.run() == CACHED


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("", "There is no compiler 'c++'"),
        ("g++-99 -m64", "There is no compiler 'g++-99'"),
        ('"g++', "is not a command"),
    ],
)
def test_no_compiler(machine, compiler, cause):
    result = machine.run(CXX=compiler, PATH=str(machine.folder / "empty"))
    error = error_of(result)
    assert cause in error and "Install a C++20 compiler" in error
    assert result.printed == ""


def test_a_compiler_that_does_not_start(machine):
    machine.compiler.write_text("#!/no/such/shell\n")
    error = error_of(machine.run())
    assert "does not start" in error and "name a compiler in CXX" in error


def test_cxx_may_have_options_or_spaces(machine):
    assert machine.run(CXX="~/c++ -m64", HOME=str(machine.folder)) == BUILT
    assert machine.builds()[0].startswith("-m64 ")
    shutil.rmtree(machine.cache)
    assert machine.run(CXX=str(machine.compiler.rename(machine.folder / "my c++"))) == BUILT


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        (
            "printf 'In file included from error.h\\na.h:1: fatal error: no Python.h\\nStop.\\n' >&2; exit 1",
            "a.h:1: fatal error: no Python.h",
        ),
        ("printf 'Fehler \\377\\n\\n' >&2; exit 1", "Fehler \ufffd"),
        ('head -c 50000 "$library" > "$output"; kill -9 $$', "the compiler ended with status -9"),
    ],
    ids=["error", "not utf-8", "killed"],
)
def test_a_failed_build_is_explained_and_the_next_run_tries_again(machine, commands, cause):
    machine.set_compiler(commands)
    error = error_of(machine.run())
    (log,) = machine.cache.glob("*/build.log")
    assert f"The build failed: {cause}\nInstall a C++20 compiler and Python's headers" in error
    assert str(log) in error and "module.cpp" in log.read_text(encoding="utf-8")
    assert len(machine.builds()) == 1
    machine.set_compiler('cp "$library" "$output"')
    assert machine.run() == BUILT


def test_ranks_that_start_together_build_once(machine):
    with machine.rank_held_in_the_compiler() as first:
        others = [machine.start(announce_the_lock) for _ in range(2)]
        assert [rank.receive() for rank in others] == ["found no library"] * 2
    assert [rank.result() for rank in (first, *others)] == [BUILT, CACHED, CACHED]
    assert len(machine.builds()) == 1


def test_a_killed_build_neither_hangs_nor_corrupts_the_next(machine):
    with machine.rank_held_in_the_compiler() as killed:
        waiting = machine.start(announce_the_lock)
        assert waiting.receive() == "found no library"
        killed.kill()
        assert killed.process.exitcode == -signal.SIGKILL
        # The first compiler has outlived its rank.
        assert waiting.result() == BUILT
    assert machine.run() == CACHED
    assert machine.library().read_bytes() == Path(build.load().__file__).read_bytes()


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_library_is_built_again(machine, share):
    assert machine.run() == BUILT
    whole = machine.library().read_bytes()
    os.truncate(machine.library(), int(share * len(whole)))
    assert machine.run() == BUILT
    assert machine.library().read_bytes() == whole


def test_a_library_that_does_not_load_says_what_to_delete(machine):
    machine.set_compiler('echo "for another system" > "$output"')
    error = error_of(machine.run())
    assert f"Delete {machine.library().parent} " in error
    machine.set_compiler('cp "$library" "$output"')
    assert error_of(machine.run()) == error
    shutil.rmtree(machine.library().parent)
    assert machine.run() == BUILT


def test_a_read_only_cache_that_is_empty_names_the_setting(machine):
    machine.cache.mkdir()
    machine.make_cache_read_only()
    error = error_of(machine.run(obey_permissions))
    assert "Permission denied" in error and "Set RECOMPUTED_CACHE_DIR" in error
    assert "compiler" not in error


def test_a_read_only_cache_that_has_the_library_is_used(machine):
    assert machine.run() == BUILT
    machine.make_cache_read_only()
    assert machine.run(obey_permissions) == CACHED


@pytest.mark.parametrize("level", [0, 1, 2], ids=["the library", "its folder", "the cache"])
def test_a_library_that_others_can_replace_is_not_loaded(machine, level):
    assert machine.run() == BUILT
    path = (machine.library(), *machine.library().parents)[level]
    path.chmod(0o757)
    error = error_of(machine.run())
    assert f"Another user can write to {path}," in error and f"chmod go-w {path}" in error
    path.chmod(0o755)
    assert machine.run() == CACHED


def allow_everyone(parent):
    os.umask(0)


def test_what_it_builds_is_private_under_any_umask_and_in_a_folder_like_tmp(machine):
    machine.cache.mkdir()
    machine.cache.chmod(0o1777)
    machine.set_compiler('cat "$library" > "$output"')
    assert machine.run(allow_everyone, RECOMPUTED_CACHE_DIR=str(machine.cache / "a/b")) == BUILT


def test_a_link_is_judged_by_where_it_leads_and_nothing_is_built_there(machine):
    (machine.folder / "open/inner").mkdir(parents=True)
    (machine.folder / "open").chmod(0o777)
    machine.cache.symlink_to(machine.folder / "open/inner")
    assert f"can write to {machine.folder / 'open'}," in error_of(machine.run())
    assert not machine.builds() and not list(machine.cache.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="gives a folder away")
def test_another_owner_counts_and_so_does_a_group_that_is_not_the_users_alone(tmp_path):
    for owner, group, is_open in [(0, 0, False), (12345, 0, True), (0, 1, True), (0, 12345, True)]:
        os.chown(tmp_path, owner, group)
        tmp_path.chmod(0o775)
        assert trust.writable_by_others(tmp_path / "cache") == (tmp_path if is_open else None)


def test_folders_above_the_home_directory_do_not_count(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    assert trust.writable_by_others(tmp_path / "me/cache") is None
    assert trust.writable_by_others(tmp_path / "you/cache") == tmp_path


def test_a_file_system_without_locks_names_the_setting(machine):
    assert "Set RECOMPUTED_CACHE_DIR" in error_of(machine.run(lose_file_locks))


def test_the_error_has_this_systems_command(machine):
    (machine.folder / "bin").mkdir()
    (machine.folder / "bin/dnf").touch(0o755)
    assert "`dnf install -y gcc-c++ python3-devel`" in error_of(
        machine.run(CXX="", PATH=str(machine.folder / "bin"))
    )


def python(machine, *args, **environment):
    environment = (
        os.environ | {"RECOMPUTED_CACHE_DIR": str(machine.cache), "CXX": str(machine.compiler)} | environment
    )
    return subprocess.run(
        [sys.executable, *args], env=environment, cwd=ROOT, capture_output=True, text=True, check=False
    )


def test_the_command_builds_ahead_of_time(machine):
    failed = python(machine, "-m", "recomputed", "build", CXX="g++-99")
    assert (
        failed.returncode == 1
        and "There is no compiler 'g++-99'" in failed.stderr
        and "Traceback" not in failed.stderr
    )
    built = python(machine, "-m", "recomputed", "build")
    assert built.returncode == 0 and str(machine.library()) in built.stdout
    machine.compiler.unlink()
    assert machine.run() == CACHED


def test_regions_handles_sessions_and_offload_need_no_compiler(machine):
    tests = "tests/regions/test_sessions.py", "tests/regions/test_selective.py", "tests/offload/test_store.py"
    chosen = "(alone and not recomputing) or test_store"
    program = f"import pytest, sys; sys.exit(pytest.main(['-q', '-k', {chosen!r}, *{tests}]))"
    finished = python(machine, "-c", program, CXX="g++-99")
    assert finished.returncode == 0 and " passed" in finished.stdout, finished.stdout
    assert not list(machine.cache.rglob("recomputed_native*"))


def test_the_wheel_has_the_sources(tmp_path):
    for package in ("recomputed", "offload"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {Path(name).name for name in archive.namelist() if name.startswith("recomputed/_native/")}
    assert "module.cpp" in shipped
    sources = (ROOT / "recomputed/_native").rglob("*")
    assert shipped == {path.name for path in sources if path.suffix in (".h", ".cpp", ".py")}
