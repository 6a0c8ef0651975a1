"""The soak passes, and fails when it should."""

import itertools

import megamoe
import pytest
import torch
from megamoe.__main__ import main

ON_THE_CPU = ["soak", "--device", "cpu", "--num-calls", "120"]


def test_local_ranks(device, capsys):
    assert main(["soak", "--device", device.type, "--num-local-ranks", "8", "--num-calls", "130"]) == 0
    assert "130 calls on each rank" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["bf16", "int4", "nvfp4", "mxfp4_bf16", "row_fp8", "mxfp8"])
def test_each_encoding(device, encoding, capsys):
    flags = ["--num-local-ranks", "2", "--num-calls", "12", "--weights", encoding]
    assert main(["soak", "--device", device.type, *flags]) == 0
    assert "12 calls on each rank" in capsys.readouterr().out


@pytest.mark.slow
def test_processes(device, capfd, monkeypatch):
    monkeypatch.setenv(megamoe.transports.symmetric.SHARED_GPU_VARIABLE, "0")  # The command must set it itself.
    assert main(["soak", "--device", device.type, "--num-processes", "2", "--num-calls", "60"]) == 0
    assert capfd.readouterr().out.count("60 calls on each rank") == 1


def after_rank_1s_calls(monkeypatch, action):
    counter = itertools.count()

    def moe(*arguments, real=megamoe.moe, **keywords):
        y = real(*arguments, **keywords)
        if arguments[-1].rank == 1:
            action(next(counter), y)

    monkeypatch.setattr(megamoe, "moe", moe)


def test_one_flipped_bit_fails_it(monkeypatch, capsys):
    flipped = []

    def flip(index, y):
        if index > 70 and len(y) and not flipped:
            y.view(torch.int16)[0, 9] ^= 1
            flipped.append(index)

    after_rank_1s_calls(monkeypatch, flip)
    assert main(ON_THE_CPU) == 1
    output = capsys.readouterr().out
    assert "MISMATCH on rank 1, call" in output
    assert "first at [0, 9]" in output


def test_a_leak_fails_it(monkeypatch, capsys):
    leaked = []
    after_rank_1s_calls(monkeypatch, lambda index, y: leaked.append(torch.ones(1 << 20)))
    assert main(ON_THE_CPU) == 1
    assert "memory grew" in capsys.readouterr().out


def test_a_rank_that_stops_fails_it(monkeypatch, capsys):
    def moe(*arguments, real=megamoe.moe, **keywords):
        return real(*arguments, **keywords) if arguments[-1].rank == 0 else None

    monkeypatch.setattr(megamoe, "moe", moe)
    assert main([*ON_THE_CPU, "--timeout-s", "0.5"]) == 1
    assert "megamoe soak: rank" in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "value"), [("--num-calls", "0"), ("--num-local-ranks", "65"), ("--hidden", "100")])
def test_bad_flags(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*ON_THE_CPU, flag, value])
    assert f"{flag.lstrip('-')} is {value}; use" in capsys.readouterr().err
