"""Times the relay between nodes on one GPU, beside the symmetric transport.

The rank is its own partner on a second node, and routes every slot there. So all tokens and results go through
NVSHMEM's calls, and the same experts do the same work. No network is involved.
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace
from functools import partial

import megamoe
import torch
from command_line import parse_with_timing_flags
from megamoe import testing
from megamoe.bench.models import MODELS, model_name
from megamoe.bench.report import device_name
from megamoe.transports import nvshmem
from megamoe.transports.local import allocate_in_process
from megamoe.transports.relay import RelayTransport

_RANKS = 8


def looped_back(alone: megamoe.SymmBuffer) -> megamoe.SymmBuffer:
    """Rank 0 of two, on two nodes. What it sends to rank 1 comes back as if rank 1 had sent it."""
    config = replace(alone.config, num_ranks=2, num_experts=2 * alone.num_experts, ranks_per_node=1)
    num_bytes = config.relay_layout().num_bytes
    if alone.device.type == "cpu":
        [own] = allocate_in_process(1, num_bytes, alone.device)
    else:
        own = nvshmem.allocate(None, num_bytes, alone.device, with_relay=True)
    memory = replace(own, addresses=own.addresses * 2, pes=own.pes and own.pes * 2)
    transport = RelayTransport(config, 0, memory, alone.timeout_s, alone.num_sms)
    return megamoe.SymmBuffer(config, 0, transport, alone.timeout_s, alone.num_sms)


def measure(model: str, sizes: list[int], device: torch.device, repeats: int) -> None:
    hidden, intermediate, all_experts, topk = MODELS[model]
    experts, generator = max(all_experts // _RANKS, topk), torch.Generator(device).manual_seed(0)
    weights = megamoe.transform_weights_for_mega_moe(*testing.random_experts(experts, hidden, intermediate, generator))
    shape = experts, max(sizes), topk, hidden, intermediate
    with (
        megamoe.get_symm_buffer_for_mega_moe(None, *shape, device, 2 if device.type == "cuda" else 60) as alone,
        looped_back(alone) as relayed,
    ):
        for tokens in sizes:
            x, ids, factors = testing.random_inputs(tokens, hidden, experts, topk, generator)
            calls = [
                partial(megamoe.moe, x, own_ids, factors, *weights, buffer)
                for own_ids, buffer in ((ids, alone), (ids + experts, relayed))
            ]
            before = relayed.count_bytes_sent()
            y = calls[1]()
            relayed.check()
            if mismatch := testing.describe_mismatch(y, calls[0]()):
                sys.exit(f"WRONG: at {tokens} tokens, {mismatch}")
            sent, needed = relayed.count_bytes_sent() - before, tokens * hidden * (1 + 2 * topk)
            times: list[list[float]] = [[], []]
            for index in (0, 1, 1, 0):
                times[index].append(testing.time_us(calls[index], device, repeats))
            relayed.check()
            direct, through = map(statistics.median, times)
            print(f"{tokens:7}{direct:12.1f}{through:12.1f}{through / direct:8.2f}{sent / needed:16.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", type=model_name, choices=list(MODELS), default="v4-pro", help="of whose experts it holds an eighth")
    options = parse_with_timing_flags(parser, [16, 128, 8192], repeats=20)
    device = options.device
    os.environ |= {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo", "NVSHMEM_REMOTE_TRANSPORT": "none"}
    if device.type == "cuda" and (reason := nvshmem.why_no_relay()):
        parser.error(reason)
    print(f"Microseconds on {device_name(device)}")
    print(f"{'tokens':>7}{'symmetric':>12}{'relayed':>12}{'ratio':>8}{'bytes / needed':>16}")
    measure(options.model, options.tokens, device, options.repeats)


if __name__ == "__main__":
    main()
