"""One rank of scripts/two_nodes.sh. The second node's ranks stall in a call, and are then cut off and killed."""

import os
import sys
import time
from pathlib import Path

import megamoe
import torch
import torch.distributed as dist
from layers import Layer, assert_same_bits
from megamoe.transports.messages import Messages

LIMIT_S = 5


def main(folder):
    dist.init_process_group("gloo")
    layer, rank = Layer(torch.device("cpu")), dist.get_rank()
    inputs = layer.inputs(300 - 70 * rank)
    buffer = layer.buffer(300, dist.group.WORLD, timeout_s=LIMIT_S, chunk_tokens=100)
    assert buffer.transport == "collective"
    assert_same_bits(layer.call(inputs, buffer), layer.expected(inputs))
    print(f"rank {rank} has the bits of one rank alone, over {buffer.transport}: {buffer.transport_reason}", flush=True)

    if rank >= dist.get_world_size() // 2:
        Messages.read = lambda *_, **__: ((folder / "stalled").touch(), time.sleep(600))
    began = time.monotonic()
    try:
        layer.call(inputs, buffer)
    except megamoe.CallFailedError as error:
        print(f"After {time.monotonic() - began:.1f} s: {error}", flush=True)
        if time.monotonic() - began < 2 * LIMIT_S:
            (folder / f"gave-up-{rank}").write_text(str(os.getpid()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
