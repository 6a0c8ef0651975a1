"""A buffer from its first call to its last, and what is left when a process ends."""

import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from layers import PATHS, Layer, assert_same_bits
from megamoe import testing
from megamoe._runtime.processes import spawn_ranks


@pytest.mark.parametrize("calls_left", [0, 1, 2, 5])
@pytest.mark.parametrize("first_path", PATHS)
def test_call_numbers_wrap(device, calls_left, first_path):
    layer = Layer(device)
    rounds = [[layer.inputs(count) for count in counts] for counts in ((9, 30), (30, 0), (4, 4), (0, 11))]
    with layer.ranks(2, 30) as fresh:
        expected = [torch.cat(layer.run(fresh, inputs)) for inputs in rounds]
    with layer.ranks(2, 30) as ranks:
        for buffer in ranks.buffers:
            testing.wrap_call_numbers_after(buffer, calls_left)

        def step(buffer):
            time.sleep(0.05 * buffer.rank)  # Rank 0 must wait, although every flag is still zero.
            return layer.call(rounds[0][buffer.rank], buffer, first_path)

        assert_same_bits(torch.cat(ranks.run(step)), expected[0])
        for inputs, outputs in zip(rounds[1:], expected[1:], strict=True):
            assert_same_bits(torch.cat(layer.check(ranks, inputs)), outputs)
        counter = ranks.buffers[0].scratch[ranks.buffers[0].config.layout().calls_ended :][:4]
        assert 0 < counter.view(torch.int32).item() <= 11


@pytest.mark.parametrize("path", PATHS)
def test_statistics_wrap(device, path):
    layer = Layer(device, experts=1, topk=1)
    statistics = torch.tensor([2**31 - 2], dtype=torch.int32, device=device)
    with layer.buffer(5) as buffer:
        layer.call(layer.inputs(5), buffer, path, cumulative_local_expert_recv_stats=statistics)
    assert statistics.item() == 3 - 2**31


@pytest.mark.parametrize("path", PATHS)
def test_use_after_destroy(device, path):
    layer = Layer(device)
    buffer = layer.buffer(4)
    memory = weakref.ref(buffer.scratch)
    buffer.destroy()
    buffer.destroy()
    assert memory() is None
    with pytest.raises(RuntimeError, match="destroyed"):
        layer.call(layer.inputs(4), buffer, path)
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.check()
    with pytest.raises(AttributeError, match="destroyed"):
        buffer.x.zero_()


@pytest.mark.parametrize("ending", ["destroy", "drop"])
def test_memory_outlives_a_call_in_flight(device, ending):
    layer = Layer(device)
    inputs = layer.inputs(5)
    ranks = layer.ranks(2, 5)
    expected, _ = layer.run(ranks, [inputs] * 2)
    outputs, began = torch.zeros(2, *expected.shape, dtype=expected.dtype, device=device), threading.Event()
    streams = [torch.cuda.Stream() if device.type == "cuda" else None for _ in range(2)]
    second = ranks.buffers.pop()

    def call(buffer):
        began.set()
        with torch.cuda.stream(streams[buffer.rank]):
            layer.call(inputs, buffer, out=outputs[buffer.rank])

    caller = threading.Thread(target=call, args=(ranks.buffers[0],))
    caller.start()
    began.wait()
    time.sleep(0.2)
    began.clear()
    latecomer = threading.Timer(0.3, call, (second,))
    latecomer.start()
    if ending == "destroy":
        ranks.buffers[0].destroy()
    else:
        memory = weakref.ref(ranks.buffers[0].native())
        ranks.buffers.clear()
        caller.join()  # On the CPU it is the call that holds the buffer.
        if device.type == "cuda":  # Beside other threads, the wait is left for the next buffer that waits anyway.
            assert memory() is not None
            latecomer.join()
            second.check()
        assert memory() is None
    assert began.is_set()
    assert_same_bits(outputs[0], expected)
    latecomer.join()
    second.destroy()


def living_members(session):
    members = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = status.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                members.append(int(status.parent.name))
    return members


def has_a_buffer(pid):
    with suppress(OSError):
        return "memfd:megamoe " in Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("ending", ["ctrl-c", "launcher killed", "rank killed"])
@pytest.mark.slow
def test_nothing_is_left_behind(ending, tmp_path):
    command = [sys.executable, "-m", "megamoe", "soak", "--device", "cpu", "--num-processes", "2"]
    command += ["--num-calls", "100000000", "--timeout-s", "100000"]
    shared_before = set(os.listdir("/dev/shm"))
    launcher = subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while len(ranks := list(filter(has_a_buffer, living_members(launcher.pid)))) < 2:
            assert launcher.poll() is None
            time.sleep(0.1)
        time.sleep(0.5)
        os.kill(ranks[0], signal.SIGSTOP)  # The other rank is now waiting for it.
        time.sleep(0.2)
        if ending == "ctrl-c":
            os.killpg(launcher.pid, signal.SIGINT)
        else:
            os.kill(launcher.pid if ending == "launcher killed" else ranks[0], signal.SIGKILL)
        assert launcher.wait(60) == {"ctrl-c": 130, "launcher killed": -signal.SIGKILL, "rank killed": 1}[ending]
        deadline = time.monotonic() + 30
        while living_members(launcher.pid) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert living_members(launcher.pid) == []
    finally:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    assert set(os.listdir("/dev/shm")) <= shared_before
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def raise_on_rank_1(rank, meeting_point):
    if rank == 1:
        raise KeyError("the rank's own")
    signal.pause()


@pytest.mark.slow
def test_a_rank_that_raises_shows_why_and_leaves_no_file(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert spawn_ranks("command", raise_on_rank_1, 2) == 1
    errors = capfd.readouterr().err
    assert "the rank's own" in errors
    assert "was ended by" not in errors  # The launcher's own signal to rank 0 is not the cause.
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.gpu
def test_an_exception_ends_the_process_while_a_call_waits():
    script = """if True:
        import torch
        from layers import Layer
        layer = Layer(torch.device("cuda", 0))
        ranks = layer.ranks(2, 5, timeout_s=1e6)
        layer.call(layer.inputs(5), ranks.buffers[0])
        raise KeyError("the engine's own")
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, 'KeyError: "the engine\'s own"')
