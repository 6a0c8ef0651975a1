"""Written as for DeepGEMM's Mega MoE harness. Nothing below the imports knows of megamoe."""

import json
import sys

import torch
import torch.distributed as dist
from megamoe.compat import deep_ep, deep_gemm, do_bench, tilelang_ops
from megamoe.compat.deep_gemm.testing import bench_kineto
from megamoe.compat.deep_gemm.utils import per_token_cast_to_fp4, per_token_cast_to_fp8
from megamoe.compat.deep_gemm.utils.dist import dist_print, init_dist, uneven_all_gather

CLAMP, ROUNDS = 10.0, 3


class Case:
    """Every round writes new values to the same addresses, which a captured baseline and any cache would rely on."""

    def __init__(self, rank, num_ranks, group, sizes):
        self.capacity, self.hidden, self.intermediate, self.experts, self.topk = sizes
        self.tokens, self.local = (self.capacity, 0, self.capacity // 3)[rank % 3], self.experts // num_ranks
        self.buffer = deep_gemm.get_symm_buffer_for_mega_moe(
            group, self.experts, self.capacity, self.topk, self.hidden, self.intermediate
        )
        self.ep_buffer = deep_ep.ElasticBuffer(
            group,
            num_max_tokens_per_rank=self.capacity,
            hidden=self.hidden,
            num_topk=self.topk,
            use_fp8_dispatch=True,
            explicitly_destroy=True,
            allow_multiple_reduction=False,
            gpu_timeout_secs=120,
            cpu_timeout_secs=120,
        )
        self.alignment = deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout()
        deep_gemm.set_mk_alignment_for_contiguous_layout(self.alignment)
        self.values = self.draw()
        self.fused_stats, self.baseline_stats = torch.zeros(2, self.local, dtype=torch.int32)

    def draw_weights(self, n, k):
        casts = [per_token_cast_to_fp4(w, use_ue8m0=True, gran_k=32) for w in torch.randn(self.local, n, k).bfloat16()]
        codes, scales = map(torch.stack, zip(*casts, strict=True))
        return codes, deep_gemm.transform_sf_into_required_layout(scales, n, k, (1, 32), self.local)

    def draw(self):
        x = torch.randn(self.tokens, self.hidden).bfloat16()
        weights, ids = torch.randn(self.tokens, self.experts).topk(self.topk, sorted=False)
        return (
            *per_token_cast_to_fp8(x, use_ue8m0=True, gran_k=32, use_packed_ue8m0=True),
            ids.masked_fill(torch.rand(ids.shape) < 0.1, -1),
            weights,
            *self.draw_weights(2 * self.intermediate, self.hidden),
            *self.draw_weights(self.hidden, self.intermediate),
        )

    def redraw(self):
        for old, new in zip(self.values, self.draw(), strict=True):
            old.copy_(new)
        self.transformed = deep_gemm.transform_weights_for_mega_moe(self.values[4:6], self.values[6:])

    def fused(self):
        buffer = self.buffer
        for target, source in zip(
            (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights), self.values[:4], strict=True
        ):
            target[: self.tokens].copy_(source)
        y = torch.empty(self.tokens, self.hidden, dtype=torch.bfloat16)
        deep_gemm.fp8_fp4_mega_moe(
            y,
            *self.transformed,
            buffer,
            cumulative_local_expert_recv_stats=self.fused_stats,
            activation_clamp=CLAMP,
            fast_math=True,
        )
        return y

    def baseline(self):
        recv_x, _, recv_weights, handle, _ = self.ep_buffer.dispatch(
            self.values[:2],
            topk_idx=self.values[2],
            topk_weights=self.values[3],
            cumulative_local_expert_recv_stats=self.baseline_stats,
            num_experts=self.experts,
            expert_alignment=self.alignment,
            do_cpu_sync=False,
            do_handle_copy=False,
            do_expand=True,
            use_tma_aligned_col_major_sf=True,
        )
        ends = handle.psum_num_recv_tokens_per_expert

        def gemm(a, b):
            d = torch.empty(a[0].size(0), b[0].size(1), dtype=torch.bfloat16)
            deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True, recipe=(1, 1, 32))
            return d

        activations = tilelang_ops.swiglu_apply_weight_to_fp8(
            x=gemm(recv_x, self.values[4:6]),
            topk_weights=recv_weights,
            avail_tokens=ends[-1],
            num_per_channels=32,
            use_col_major_scales=True,
            round_scale=True,
            ue8m0_scale=True,
            output_bf16=False,
            clamp_value=CLAMP,
            fast_math=True,
        )
        return self.ep_buffer.combine(gemm(activations, self.values[6:]), handle=handle)[0]


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    return lambda: graph.replay() or y


def main(local_rank, num_local_ranks, sizes, trace_folder):
    rank, num_ranks, group = init_dist(local_rank, num_local_ranks)
    torch.manual_seed(rank)
    case = Case(rank, num_ranks, group, sizes)
    compared, slots = [], 0
    for kind in ("eager", "graph") if torch.cuda.is_available() else ("eager",):
        baseline = captured(case.baseline) if kind == "graph" else case.baseline
        for _ in range(ROUNDS):
            case.redraw()
            y = case.fused()
            assert torch.equal(y, baseline()) and (y.any() or not case.tokens)
            assert torch.equal(case.fused_stats, case.baseline_stats)
            slots += int((uneven_all_gather(case.values[2], group=group) // case.local == rank).sum())
            assert case.baseline_stats.sum() == slots > 0
            compared.append(kind)

    fused_s = bench_kineto(
        case.fused,
        "mega_moe",
        barrier=lambda: case.ep_buffer.barrier(use_comm_stream=False),
        trace_path=f"{trace_folder}/rank{rank}.json",
    )
    baseline_ms = do_bench(case.baseline, _n_warmup=5, _n_repeat=1, backend="cudagraph", return_mode="median")
    dist_print("Results:", once_in_node=True)
    for turn in range(num_ranks):
        result = {"compared": compared, "fused_s": fused_s, "baseline_ms": baseline_ms}
        dist_print(json.dumps(result) if turn == rank else "")
    dist.barrier()
    case.buffer.destroy()
    case.ep_buffer.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, processes, *numbers = sys.argv[1:]
    torch.multiprocessing.spawn(main, (int(processes), [*map(int, numbers)], folder), int(processes))
