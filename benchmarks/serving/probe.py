"""vLLM mixes `Probe` into its worker, so these run where the model is."""

from typing import Any

import megamoe
import torch
from megamoe import testing
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import unlock_workspace


class Probe:
    def time_block(self: Any, num_tokens: int) -> float:
        """Device microseconds of the last layer's whole MoE block, replayed from a graph with a cold L2."""
        layer, config = self.get_model().model.layers[-1], self.vllm_config
        generator = torch.Generator(self.device).manual_seed(num_tokens)
        shape = num_tokens, config.model_config.get_hidden_size()
        x = torch.randn(shape, device=self.device, generator=generator).bfloat16()
        is_padding = torch.zeros(num_tokens, dtype=torch.bool, device=self.device)
        token_ids = torch.zeros(num_tokens, dtype=torch.int32, device=self.device)

        def call() -> Any:
            with set_forward_context(None, config, num_tokens, skip_compiled=True, is_padding=is_padding):
                return layer.ffn(x, token_ids) if hasattr(layer, "ffn") else layer.mlp(x)

        unlock_workspace()  # Marlin takes more of it for each new stream.
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode():
            call()
            with torch.cuda.graph(graph):
                y = call()
        time = testing.time_us(graph.replay, self.device)
        if not y.isfinite().all():
            raise ArithmeticError(f"the block's output is not finite at {num_tokens} tokens")
        return time

    def count_calls(self: Any) -> tuple[int, int]:
        """Of megamoe's kernel: those that the device has run, and those that Python has made since it was first asked.
        The rest of an interval's calls were replayed from graphs.
        """
        if not hasattr(self, "_eager_calls"):
            self._eager_calls, moe = 0, megamoe.moe

            def counted(*arguments: Any, **options: Any) -> torch.Tensor:
                self._eager_calls += 1
                return moe(*arguments, **options)

            vars(megamoe)["moe"] = counted
        return int(_counter("calls_ended")), self._eager_calls

    def fail_next_call(self) -> None:
        """It will seem to find a block of another call still on the buffer."""
        with torch.inference_mode():
            _counter("worker_tickets").fill_(1)

    def expert_placement(self: Any) -> list[int]:
        """The logical expert in each slot of the first layer, as the load balancer has it now."""
        [state] = self.model_runner.eplb_state.model_states.values()
        placement: list[int] = state.physical_to_logical_map[0].tolist()
        return placement


def _counter(name: str) -> torch.Tensor:
    from megamoe.integrations.vllm.buffers import live_buffers

    [buffer] = live_buffers()
    first = getattr(buffer.config.layout(), name)
    return buffer.scratch[first : first + 4].view(torch.int32)
