"""A torch whose private parts have changed is refused, and the check itself disturbs nothing."""

import contextlib
import gc
import importlib.util
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import recomputed
from recomputed import _compat
from recomputed._compat import selftest, settings
from tests.support import scheduler_with


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(selftest, "_has_warned", False)
    caches = (selftest._faults, selftest._fsdp_faults)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def a_step():
    with scheduler_with():
        torch.ones(2, requires_grad=True).sin().sum().backward()


def a_region():
    recomputed.checkpoint(torch.sin, torch.ones(2, requires_grad=True))


def assert_refused(cause):
    message = f"torch {re.escape(torch.__version__)}: .*{cause}.*Install a torch from 2.11 to 2.16"
    for use in (a_step, a_region):
        with pytest.raises(RuntimeError, match=message):
            use()


def settings_as_imported_now():
    spec = importlib.util.spec_from_file_location("settings_again", settings.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "name",
    [
        "_get_mkldnn_enabled",
        "_set_mkldnn_enabled",
        "_get_cudnn_benchmark",
        "_set_sdp_use_flash",
        "_get_fp32_precision_getter",
        "_get_deterministic_algorithms_warn_only",
    ],
)
def test_a_missing_setting_is_refused(monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, name)
        changed = settings_as_imported_now()
    monkeypatch.setattr(selftest, "settings", changed)
    assert_refused(f"{name} is missing")


@pytest.mark.parametrize(
    ("version", "is_missed"), [("2.12.1+cpu", False), ("2.13.0a0+git1234", False), ("2.13.0+cpu", True)]
)
def test_a_newer_setting_is_missed_only_from_its_release_on(monkeypatch, version, is_missed):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delattr(torch._C, "_get_cudnn_depthwise_kernel", raising=False)
    assert ("torch._C._get_cudnn_depthwise_kernel" in settings_as_imported_now().MISSING) == is_missed


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("_get_mkldnn_enabled", lambda: True),
        ("_set_mkldnn_enabled", lambda on: None),
        ("_set_mkldnn_enabled", lambda on, scope: None),
    ],
)
def test_a_setting_that_no_longer_works_is_refused(monkeypatch, name, stand_in):
    with mock.patch.object(torch._C, name, stand_in):
        monkeypatch.setattr(selftest, "settings", settings_as_imported_now())
    assert_refused("mkldnn_enabled")
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("offset", [-1, 1])
def test_a_use_count_that_counts_differently_is_refused(monkeypatch, offset):
    count = torch._C._storage_Use_Count
    monkeypatch.setattr(torch._C, "_storage_Use_Count", lambda address: count(address) + offset)
    assert_refused("use count")


def test_a_version_that_stands_still_is_refused(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "_version", 0)
    assert_refused("version counter")


@pytest.mark.parametrize("entry", ["backward", "grad"])
def test_an_entry_to_the_engine_that_passes_the_wrapper_by_is_refused(monkeypatch, entry):
    monkeypatch.setattr(torch.autograd, entry, lambda *args, **kwargs: None)
    assert_refused("_engine_run_backward behaves differently")


def test_a_missing_entry_to_the_engine_is_refused(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    assert_refused("_engine_run_backward could not be used")


@pytest.mark.parametrize("version", ["2.17.0.dev20270101+cpu", "2.100.0", "3.0.0"])
def test_a_newer_torch_warns_once(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.warns(RuntimeWarning, match=f"^torch {re.escape(version)} is newer") as caught:
        a_step()
        a_region()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_patch_release_of_a_tested_torch_does_not_warn(monkeypatch, recwarn):
    monkeypatch.setattr(torch, "__version__", "2.16.3+cu132")
    a_region()
    assert not recwarn


class NoOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        raise AssertionError(op)


class NoFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        raise AssertionError(function)


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FakeTensorMode,
        NoOps,
        NoFunctions,
    ],
)
def test_it_passes_in_any_context_and_changes_nothing(context):
    every = settings.Settings(
        settings.GENERAL_SETTINGS
        + settings.HOST_SETTINGS
        + settings.ACCELERATOR_SETTINGS
        + settings.ATTENTION_SETTINGS
        + settings.ATTENTION_ORDER
    )

    def state():
        return every.read(), torch.autograd._engine_run_backward, _compat.next_node_number()

    random_state = torch.get_rng_state()
    with context():
        before = state()
        selftest.check_torch()
        assert state() == before
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.fixture
def shard():
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class Layer(nn.Linear):
        """A type that FSDP2 has not met in another test."""

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield lambda: fully_shard(Layer(4, 4), mesh=init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()


def move_the_registry(monkeypatch, model):
    monkeypatch.setattr(sys.modules["torch.distributed._composable_state"], "_module_state_mapping", {})


def rename_the_groups(monkeypatch, model):
    state = vars(model._get_fsdp_state())
    monkeypatch.delitem(state, "_fsdp_param_groups" if "_fsdp_param_groups" in state else "_fsdp_param_group")


def rename_the_gathered_parameter(monkeypatch, model):
    kind = type(next(_compat.fsdp_records()))
    monkeypatch.setattr(kind, "unsharded_param", property(lambda record: record._whole_param))


@pytest.mark.parametrize("change", [move_the_registry, rename_the_groups, rename_the_gathered_parameter])
def test_a_changed_fsdp2_is_refused_once_it_is_in_use(monkeypatch, shard, change):
    gc.collect()
    a_step()
    model = shard()
    change(monkeypatch, model)
    assert_refused("FSDP2")


def test_fsdp2_is_checked_when_only_its_second_module_is_alive_at_a_step(monkeypatch, shard):
    shard()
    gc.collect()
    a_step()
    model = shard()
    rename_the_groups(monkeypatch, model)
    assert_refused("FSDP2")


def test_fsdp2_passes_with_a_module_and_with_only_its_class_left(shard):
    model = shard()
    assert len(list(_compat.fsdp_records())) >= 2
    selftest.check_torch()
    kind = type(model)
    del model
    gc.collect()
    selftest._fsdp_faults.cache_clear()
    selftest.check_torch()
    assert kind in _compat.fsdp_base_class().__subclasses__()
