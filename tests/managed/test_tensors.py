"""A managed tensor is never absent, and none of its bytes is ever lost."""

import copy
import errno
import functools
import gc
import io
import itertools
import os
import pickle
import sys
import threading
import weakref

import pytest
import torch

import recomputed
from offload import OffloadError, homes, libc, mapped_homes, pages
from recomputed import BudgetError, CheckpointPolicy, MemoryBudget, RecomputeScheduler
from tests.managed.loops import WEIGHT_BYTES, Net, adamw, is_in_a_file, offloaded_bytes, on_disk, start
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("starved")


def accumulating(loop):
    for _ in range(3):
        loop.backward(), loop.backward()
        loop.optimizer.step()
        loop.optimizer.zero_grad(set_to_none=False)


def evaluating(loop):
    losses = []
    for mode in (torch.no_grad, torch.inference_mode):
        loop.step()
        with mode():
            losses.append(loop.model().clone())
    loop.step()
    return losses


def writing_behind_torchs_back(loop):
    weight = loop.model.layers[2].weight
    array, alias = weight.detach().numpy(), loop.model.state_dict()["layers.3.weight"]
    for _ in range(3):
        loop.backward()
        array *= 0.5
        weight.grad.data.numpy()[:] += 1
        alias.data.clamp_(-0.05, 0.05)
        loop.optimizer.step()
        loop.optimizer.state[weight]["exp_avg"].zero_()
    return torch.tensor(array), alias.clone()


def changing_the_model(loop):
    loop.step()
    loop.model.layers[1].requires_grad_(True)
    loop.model.layers[2].weight.data = torch.ones_like(loop.model.layers[2].weight) / 100
    loop.step()
    loop.model.layers.append(torch.nn.Linear(128, 128))
    loop.optimizer.add_param_group({"params": loop.model.layers[-1].parameters()})
    loop.step()
    loop.model.layers[3].weight.share_memory_()
    loop.step()


def resuming(loop):
    loop.step(2)
    torch.save(
        {"model": loop.model.state_dict(), "optimizer": loop.optimizer.state_dict()}, file := io.BytesIO()
    )
    loop.step()
    file.seek(0)
    saved = torch.load(file, weights_only=True)  # It refuses any class of ours.
    loop.model.load_state_dict(saved["model"])
    loop.optimizer.load_state_dict(saved["optimizer"])
    loop.step(2)


def copying(loop):
    loop.step()
    whole = pickle.dumps((loop.model, loop.optimizer))
    assert b"recomputed" not in whole
    copies = pickle.loads(whole)[0], copy.deepcopy(loop.model)
    loop.step()
    return [dict(each.state_dict()) for each in copies]


def with_backward_after_the_block(loop):
    for _ in range(3):
        with loop.block:
            loss = loop.model()
        loss.backward()
        loop.optimizer.step()


def with_no_block(loop):
    for _ in range(2):
        loop.model().backward()
        loop.optimizer.step()


def with_regions_and_autocast(loop):
    for _ in range(6):
        with loop.block, torch.autocast("cpu"):
            recomputed.checkpoint(loop.model, 16).backward()
        loop.optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        *(accumulating, evaluating, writing_behind_torchs_back, changing_the_model, resuming, copying),
        *(with_backward_after_the_block, with_no_block, with_regions_and_autocast),
    ],
)
def test_an_unedited_program_gets_the_plain_results(program):
    def run(loop):
        return program(loop), loop.outcome()

    loop = start(on_disk())
    assert_identical(run(loop), run(start()))
    loop.step()
    assert all(offloaded_bytes(loop.block.report()))


def test_replays_read_weights_that_are_away_and_steps_still_repeat_natively():
    expected = start()
    expected.step(7)
    loop = start()
    loop.block = RecomputeScheduler(on_disk(), policy=lambda saved: CheckpointPolicy.PREFER_RECOMPUTE)
    loop.block.manage(loop.model, loop.optimizer)
    loop.step(7)
    assert_identical(loop.model.state_dict(), expected.model.state_dict())
    report = loop.block.report()
    assert report.recomputed_bytes
    assert offloaded_bytes(report) == (20 * WEIGHT_BYTES, 10 * WEIGHT_BYTES, 11 * WEIGHT_BYTES)
    assert "in a tier" in str(report)


def test_the_report_counts_what_is_written_each_step(monkeypatch):
    loop, written, write = start(on_disk(), functools.partial(adamw, fused=True)), [], os.pwritev
    loop.step(2)
    monkeypatch.setattr(os, "pwritev", lambda *args: written.append(write(*args)) or written[-1])
    loop.step()
    # Two moments, a weight, and a gradient before and after clipping. The tied weight's first part. Ragged
    # ends stay in RAM.
    assert (
        loop.block.report().disk_written_bytes
        == (10 * 5 + 1) * WEIGHT_BYTES
        == pytest.approx(sum(written), rel=0.07)
    )


def test_generate_and_save_pretrained_with_weights_that_a_file_lends(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, vocab_size=128
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "first")

    def run(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
        optimizer, tokens = adamw(model.parameters()), torch.arange(16)[None]
        scheduler = RecomputeScheduler(on_disk())
        if name == "managed":
            scheduler.manage(model, optimizer)
        with scheduler:
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        assert is_in_a_file(model.lm_head.weight) == (name == "managed")
        model.save_pretrained(tmp_path / name)
        generated = model.generate(tokens, max_new_tokens=4, do_sample=False, pad_token_id=0)
        return generated.tolist(), (tmp_path / name / "model.safetensors").read_bytes()

    before = (tmp_path / "first/model.safetensors").read_bytes()
    assert run("managed") == run("plain")
    assert (tmp_path / "first/model.safetensors").read_bytes() == before


def test_an_array_that_lent_its_memory_outlives_the_parameter():
    array = torch.rand(256, 256).numpy().copy()
    expected, model = array.copy(), torch.nn.ParameterList([torch.nn.Parameter(torch.from_numpy(array))])
    scheduler = RecomputeScheduler(on_disk())
    scheduler.manage(model)
    assert is_in_a_file(model[0])
    del model
    scheduler.manage(other := Net())
    assert is_in_a_file(other.head.weight) and (array == expected).all()


@pytest.mark.parametrize("how", ["closed", "closed with no room", "dropped"])
def test_the_loop_goes_on_after_the_scheduler(how, monkeypatch):
    expected = start()
    expected.step(4)
    threads, loop = set(threading.enumerate()), start(on_disk())
    loop.step(2)
    if how == "closed with no room":
        monkeypatch.setattr("offload.cpu.CpuDevice.capacity_bytes", lambda self: 0)
    if how != "dropped":
        loop.block.close()
    scheduler, loop.block = weakref.ref(loop.block), expected.block
    gc.collect()
    assert scheduler() is None
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert {is_in_a_file(weight) for weight in loop.model.parameters()} == {how != "closed"}
    assert not (
        loop.optimizer._optimizer_step_pre_hooks or loop.model.head.weight._post_accumulate_grad_hooks
    )
    loop.step(2)
    assert_identical(loop.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_second_scheduler_takes_over_from_the_first(is_dropped):
    expected = start()
    expected.step(6)
    loop = start(on_disk())
    loop.step(2)
    first, loop.block = loop.block, RecomputeScheduler(on_disk())
    if is_dropped:
        first = None
        gc.collect()
    loop.block.manage(loop.model, loop.optimizer)
    loop.step(2)
    if first is not None:
        first.close()
    assert all(map(is_in_a_file, loop.model.parameters()))
    loop.step(2)
    assert_identical(loop.model.state_dict(), expected.model.state_dict())


def test_two_schedulers_that_meet_at_a_storage_lose_nothing():
    def run(is_managed):
        loop, other = start(on_disk() if is_managed else None), start()
        other.model.load_state_dict(loop.model.state_dict(), assign=True)
        if is_managed:
            other.block = RecomputeScheduler(on_disk())
            other.block.manage(other.model)
        for _ in range(3):
            loop.step()
            other.backward()
        return loop.outcome(), other.outcome()

    assert_identical(run(True), run(False))


def test_a_tensor_stays_while_another_threads_op_has_it():
    loop, has_begun, may_end = start(on_disk()), threading.Event(), threading.Event()
    weight = loop.model.layers[1].weight

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(_, tensor):
            tensor.mul_(1)
            has_begun.set()
            may_end.wait()

    (thread := threading.Thread(target=Slow.apply, args=[weight])).start()
    has_begun.wait()
    try:
        loop.step(2)
        assert not is_in_a_file(weight)
    finally:
        may_end.set()
        thread.join()
    loop.step()
    assert is_in_a_file(weight)


def test_an_exception_that_interrupts_the_listener_reaches_the_program(monkeypatch):
    loop, exits = start(on_disk()), [SystemExit]

    def page_in(*_):
        if exits:
            raise exits.pop()

    monkeypatch.setattr(pages, "page_in", page_in)
    with pytest.raises(SystemExit), torch.no_grad():
        loop.model()


def test_gradients_that_numpy_has_seen_give_their_space_back():
    loop = start(on_disk(disk=60 * WEIGHT_BYTES))
    for weight in loop.model.layers[2:].parameters():
        weight.register_hook(lambda gradient: (gradient.numpy(), None)[1])
    loop.step(6)
    assert offloaded_bytes(loop.block.report())[1] == 10 * WEIGHT_BYTES


def test_a_managed_model_is_freed_with_its_places_in_the_file():
    gc.collect()
    before, loop = len(homes.occupied), start(on_disk())
    loop.step(2)
    scheduler, model = loop.block, weakref.ref(loop.model)
    assert len(homes.occupied) == before + 31
    del loop
    gc.collect()
    assert model() is None
    scheduler.close()
    assert len(homes.occupied) == before


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("call", ["offload.libc.fallocate", "os.pwritev"])
def test_after_a_failed_write_all_is_whole_and_the_disk_is_tried_again(call, monkeypatch):
    expected = start()
    expected.step(4)
    loop = start(on_disk())
    with monkeypatch.context() as patch:
        patch.setattr(call, failing(errno.ENOSPC))
        with pytest.warns(RuntimeWarning, match="No space left.*Nothing is lost") as caught:
            loop.step(2)
    assert len(caught) == 1
    loop.step(2)
    assert_identical(loop.model.state_dict(), expected.model.state_dict())
    assert is_in_a_file(loop.optimizer.state[loop.model.head.weight]["exp_avg"])


def test_a_failed_read_leaves_the_tensor_readable_and_the_update_whole(monkeypatch):
    expected = start()
    expected.step(2)
    loop = start(on_disk())
    loop.step()
    monkeypatch.setattr(pages, "move_filled", failing(errno.ENOMEM))
    loop.step()
    assert_identical(loop.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("when", ["between steps", "in the block", "in the optimizer's step", "at a save"])
def test_a_write_that_fails_later_in_the_system_is_loud_before_the_results_are_used(when, monkeypatch):
    loop, call, fail = start(on_disk()), libc.call, failing(errno.EIO)
    loop.step()
    loop.backward()

    def lose_a_page(*_):
        monkeypatch.setattr(libc, "call", lambda *args: (fail if "sync_file_range" in args else call)(*args))

    action = loop.backward
    if when == "between steps":
        lose_a_page()
        loop.model.register_forward_hook(lambda *_: pytest.fail("a forward has run"))
    elif when == "in the block":
        loop.model.register_forward_hook(lose_a_page)
    elif when == "in the optimizer's step":
        sqrt, action = torch.Tensor.sqrt, loop.optimizer.step
        monkeypatch.setattr(torch.Tensor, "sqrt", lambda self: (lose_a_page(), sqrt(self))[1])
    else:
        action = loop.optimizer.state_dict
        monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(OffloadError, match="Resume from the last checkpoint"):
        action()
    assert not any(map(is_in_a_file, loop.model.parameters()))
    assert all(weight.any() for weight in loop.model.parameters())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.usefixtures("no_collector")  # A finalizer of older garbage would swallow the exception.
def test_a_signals_exception_at_any_line_of_a_move_loses_nothing():
    files = {module.__file__ for module in (homes, mapped_homes, pages)}
    for line in itertools.count():
        model = torch.nn.Linear(256, 256, bias=False)
        expected, lines, scheduler = (
            model.weight.detach().clone(),
            itertools.count(),
            RecomputeScheduler(on_disk()),
        )

        def trace(frame, event, _, lines=lines, line=line):
            if event == "line" and next(lines) == line:
                raise SystemExit
            return trace if frame.f_code.co_filename in files else None

        sys.settrace(trace)
        try:
            scheduler.manage(model)
            scheduler.close()
        except SystemExit:
            pass
        else:
            break
        finally:
            sys.settrace(None)
        model.weight.detach().numpy()[:] *= 2
        scheduler = RecomputeScheduler(on_disk())
        scheduler.manage(model, other := Net(2))
        assert torch.equal(model.weight, 2 * expected) and is_in_a_file(other.head.weight), line
        scheduler.close()
    assert line > 100


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (lambda: [], ValueError, "no parameters"),
        (lambda: [Net().parameters()], TypeError, "not a generator"),
        (lambda: [Net().to("meta")], ValueError, "parameters on meta"),
    ],
)
def test_bad_arguments_are_explained(given, error, message):
    with pytest.raises(error, match=message):
        RecomputeScheduler(on_disk()).manage(*given())


def test_manage_needs_a_total_an_open_scheduler_and_no_block():
    with pytest.raises(ValueError, match="needs a budget with a total"):
        RecomputeScheduler(MemoryBudget(activations="1GiB")).manage(Net())
    with RecomputeScheduler(on_disk()) as scheduler, pytest.raises(RuntimeError, match="before the loop"):
        scheduler.manage(Net())
    with pytest.raises(BudgetError, match="the rest of the process has"):
        RecomputeScheduler(on_disk(total="2MiB")).manage(Net())
    scheduler.close()
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.manage(Net())
