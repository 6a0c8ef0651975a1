"""What to do while PyTorch records a program. It sees operators, and nothing of a kernel launched beside them."""

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_watched() -> bool:
    """Whether a compiler, a tracer or a dispatch mode expects to see every operator."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing()


def refuse_recording() -> None:
    """Modes that only look on, such as a FLOP counter, lose nothing that matters. No mode is on within an operator."""
    if torch._C._is_tracing() or (
        is_in_torch_dispatch_mode()
        and (get_proxy_mode() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))
    ):
        raise RuntimeError(
            "this megamoe function is no PyTorch operator, so the trace would leave it out; call it before tracing. "
            "megamoe.moe, megamoe.route, megamoe.map_experts and MegaMoE can be traced"
        )
