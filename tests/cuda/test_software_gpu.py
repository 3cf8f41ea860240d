"""Shows that the software GPU finds what it is meant to."""

import contextlib
import mmap
import os
import subprocess
import sys
import tempfile
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

from tests import software_gpu
from tests.software_gpu import take_races
from tests.support import MiB

pytestmark = pytest.mark.software_gpu


def in_a_process(program, **settings):
    command = [sys.executable, "-c", f"import torch\n{program}"]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)


@contextlib.contextmanager
def pinned_slab():
    slab, runtime = torch.frombuffer(mmap.mmap(-1, MiB), dtype=torch.uint8), torch.cuda.cudart()
    assert not int(runtime.cudaHostRegister(slab.data_ptr(), MiB, 0))
    yield slab
    runtime.cudaHostUnregister(slab.data_ptr())


def assert_races(is_expected, words):
    races = take_races()
    assert bool(races) == is_expected and all(words in race for race in races), races


# Memory


def test_the_real_allocator_runs_out_on_a_small_card_and_recovers():
    held, failures = [], torch.cuda.memory_stats()["num_ooms"]
    with software_gpu.card_of(torch.cuda.memory_reserved() + 110 * MiB):
        assert torch.cuda.mem_get_info()[0] == 110 * MiB
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                held.append(torch.ones(20 * MiB, dtype=torch.uint8, device="cuda"))
        assert (len(held), torch.cuda.memory_stats()["num_ooms"]) == (5, failures + 1)
        held.clear()
        torch.ones(100 * MiB, dtype=torch.uint8, device="cuda")
    torch.empty(200 * MiB, dtype=torch.uint8, device="cuda")


def test_pinning_is_counted_and_refused_past_its_limit():
    before = software_gpu.pinned_bytes()
    with software_gpu.pinning_at_most(MiB), pinned_slab():
        assert software_gpu.pinned_bytes() == before + MiB
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.empty(256 * MiB, dtype=torch.uint8, pin_memory=True)
    assert software_gpu.pinned_bytes() == before


def test_an_error_that_nobody_clears_is_blamed_on_the_next_kernel():
    x, buffer = torch.ones(2, device="cuda"), torch.empty(MiB, dtype=torch.uint8)
    with software_gpu.pinning_at_most(0):
        assert int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), MiB, 0))
    with pytest.raises(RuntimeError, match="out of memory"):
        x.sin()
    x.sin()


def test_an_op_that_runs_out_of_memory_has_changed_nothing():
    x, norm = torch.ones(4096, 2048, device="cuda"), torch.nn.BatchNorm1d(2048, device="cuda")
    state, total = torch.cuda.get_rng_state(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 4 * MiB) / total)
    try:
        for op in (norm, F.dropout):
            with pytest.raises(torch.OutOfMemoryError):
                op(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not norm.running_mean.any() and torch.equal(torch.cuda.get_rng_state(), state)


def test_each_stream_that_multiplies_matrices_gets_a_workspace():
    x = torch.ones(8, 8, device="cuda")
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        x @ x
    assert torch.cuda.memory_allocated() - before >= 8 * MiB


def test_the_environment_sets_it_up():
    program = """
x = torch.arange(6.0, device="cuda:1").view(2, 3).t()
event = torch.cuda.current_stream(1).record_event()
print(torch.cuda.mem_get_info()[1] >> 20, torch.cuda.device_count())
print(event.query(), x.to("cuda:0").sum().item(), event.query())
print(torch.empty(1 << 20, dtype=torch.uint8, pin_memory=True).is_pinned())
torch.empty(4 << 20, dtype=torch.uint8, pin_memory=True)
"""
    ended = in_a_process(
        program,
        SOFTWARE_GPU_MIB="110",
        SOFTWARE_GPU_COUNT="3",
        SOFTWARE_GPU_LAG_PERCENT="100",
        SOFTWARE_GPU_PINNED_MIB="2",
    )
    assert ended.stdout.split() == ["110", "3", "False", "15.0", "True", "True"], ended.stderr
    assert "out of memory" in ended.stderr


# Time


def test_a_seed_fixes_which_polls_say_ready():
    def answers(percent, seed):
        with software_gpu.lagging(percent, seed):
            return [torch.cuda.current_stream().record_event().query() for _ in range(40)]

    assert answers(50, 1) == answers(50, 1) != answers(50, 2)
    assert all(answers(0, 1)) and not any(answers(100, 1))


@pytest.mark.parametrize(
    ("action", "count"),
    [
        (torch.Tensor.item, 1),
        (torch.Tensor.cpu, 1),
        (torch.nonzero, 1),
        (lambda x: torch.cuda.synchronize(), 1),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), 1),
        (lambda x: torch.cuda.current_stream().record_event().query(), 0),
        (lambda x: x.to("cpu", non_blocking=True), 0),
        (torch.sin, 0),
    ],
)
def test_waits_of_the_host_are_counted(action, count):
    x, before = torch.ones(1, device="cuda"), software_gpu.host_waits()
    action(x)
    assert software_gpu.host_waits() - before == count


def test_a_stall_holds_back_the_streams_that_wait_for_it():
    side = torch.cuda.Stream()
    torch.cuda._sleep(10**11)
    assert side.query()
    side.wait_stream(torch.cuda.current_stream())
    assert not side.query()
    side.synchronize()
    assert torch.cuda.current_stream().query()


# Races


@pytest.mark.parametrize("waits", [False, True])
def test_wait_stream(waits):
    x, side = torch.ones(1024, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    assert_races(not waits, "reads memory that aten::fill_.Scalar on stream 0 may still be writing")


@pytest.mark.parametrize("records", [False, True])
def test_record_stream(records):
    x, side = torch.ones(3 * MiB, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    if records:
        x.record_stream(side)
    del x
    torch.ones(3 * MiB, device="cuda")
    assert_races(not records, "writes memory that aten::sin on stream")


def write_to_a_file(tensor):
    with tempfile.TemporaryFile() as file:
        os.pwritev(file.fileno(), [tensor.numpy()], 0)


@pytest.mark.parametrize("read", [torch.sum, torch.clone, write_to_a_file])
@pytest.mark.parametrize("waits", [False, True])
def test_the_host_reads_a_pinned_buffer(waits, read):
    pinned = torch.ones(1024, device="cuda").to("cpu", non_blocking=True)
    if waits:
        torch.cuda.current_stream().record_event().synchronize()
    read(pinned)
    assert_races(not waits, "on the host reads memory that a copy to the host")


@pytest.mark.parametrize("waits", [False, True])
def test_unpinning_under_a_copy(waits):
    with pinned_slab() as slab:
        slab.to("cuda", non_blocking=True)
        if waits:
            torch.cuda.synchronize()
    assert_races(not waits, "cudaHostUnregister on the host releases")


def test_unmapping_under_a_kernel_sets_the_exit_status():
    program = """
x, side = torch.ones(8 << 20, device="cuda"), torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    x.sin_()
del x
torch.cuda.empty_cache()
"""
    ended = in_a_process(program, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert (ended.returncode, "cuMemUnmap" in ended.stderr) == (66, True), ended.stderr


# Kernels


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes))


@pytest.mark.parametrize(("autocast", "fused"), [(False, None), (True, True)])
def test_a_llama_trains_as_on_the_cpu(autocast, fused):
    def losses(device):
        torch.manual_seed(0)
        model, tokens = llama().to(device), torch.randint(256, (2, 32)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=fused)
        for _ in range(6):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    on_cuda = list(losses("cuda"))
    assert on_cuda[-1] < on_cuda[0] - 1
    assert on_cuda == pytest.approx(list(losses("cpu")), rel=1e-2 if autocast else 1e-5)


def test_backward_runs_on_the_device_thread():
    x, threads = torch.ones(1, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sin().backward()
    assert len(threads) == 1 and threads[0] != threading.get_ident()


@pytest.mark.parametrize(
    "op", [F.dropout, torch.rand_like, lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.5)]
)
def test_random_ops_replay_from_the_cuda_state(op):
    x = torch.randn(1, 2, 16, 16, device="cuda")
    on_cpu, on_cuda = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = op(x), op(x)
    torch.cuda.set_rng_state(on_cuda)
    assert torch.equal(op(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)


@pytest.mark.parametrize(
    ("op", "dtype", "backend"),
    [
        (lambda x: attention(x, is_causal=True), torch.bfloat16, SDPBackend.FLASH_ATTENTION),
        (lambda x: attention(x, attn_mask=x.cos()), torch.float32, SDPBackend.EFFICIENT_ATTENTION),
        (lambda x: F.rms_norm(x, (16,), x[0, 0, 0]), torch.float32, None),
        (lambda x: x.log_softmax(-1, torch.float32), torch.float16, None),
        (lambda x: F.conv2d(x, x[..., :3, :3]), torch.float32, None),
    ],
)
def test_twins_agree_with_the_cpu(op, dtype, backend):
    def result_and_gradient(x):
        result = op(x.requires_grad_())
        return result.cpu().float(), torch.autograd.grad(result.sin().sum(), x)[0].cpu().float()

    x, tolerance = torch.randn(2, 2, 16, 16).to(dtype), 1e-4 if dtype is torch.float32 else 5e-2
    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        on_cuda = result_and_gradient(x.cuda())
    torch.testing.assert_close(on_cuda, result_and_gradient(x.float()), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("op", [torch._foreach_add_, torch._foreach_copy_])
def test_a_foreach_op_counts_as_a_write(op):
    x = torch.ones(2, device="cuda")
    op([x], [x.clone()])
    assert x._version == 1


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_kernel_without_a_stand_in_is_loud():
    with pytest.raises(RuntimeError, match="no stand-in"):
        torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8).cuda().int_repr()
