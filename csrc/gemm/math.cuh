// The math warps' loop: multiply, round to BF16, transpose through shared memory, and hand each
// slab's outputs to an epilogue.
#pragma once

#include "device/recorder.cuh"
#include "gemm/bias.cuh"
#include "gemm/build.cuh"
#include "gemm/output_slab.cuh"

namespace megamoe::gemm {

template <bool kWithBiases, int kWidth, class Sums>
MEGAMOE_DEVICE void write_slab(const Sums& sums, BiasForm form, uint32_t base, OutputStage stage, int slab,
                               int thread) {
  const int warp = thread / kWarpThreads, lane = thread % kWarpThreads, row = slab * kSlabRows + warp * 16 + lane / 4;
  const uint32_t row_scales = base + stage.row_scales_at() + row * 4;
  const float row_scale[] = {ptx::load_shared<float>(row_scales), ptx::load_shared<float>(row_scales + 8 * 4)};
  const uint32_t token_scales = base + stage.token_scales_at() + lane % 4 * sizeof(float2);
  const uint32_t to = base + stage.slab_at(slab) + OutputSlab::chunk_at(lane % 8, 2 * warp + lane / 8 % 2);

  float bias[2] = {};
  if constexpr (kWithBiases) form.read(base, stage, row, bias);
  const uint32_t factors = token_scales + (stage.bias_factors_at() - stage.token_scales_at());

  // Scales are read one step ahead: the compiler will not move a load past the store.
  float2 next_scale, next_factor{};
  auto read_ahead = [&](int j) {
    next_scale = ptx::load_shared<float2>(token_scales + j * 8 * 4);
    if constexpr (kWithBiases) next_factor = ptx::load_shared<float2>(factors + j * 8 * 4);
  };
  read_ahead(0);
#pragma unroll
  for (int j = 0; j < kWidth / 8; ++j) {
    const float2 token_scale = next_scale, factor = next_factor;
    if (j + 1 < kWidth / 8) read_ahead(j + 1);
    auto rounded = [&](int half) {
      const float2 sum = sums.total(2 * j + half);
      float2 output{apply_scales(sum.x, row_scale[half], token_scale.x),
                    apply_scales(sum.y, row_scale[half], token_scale.y)};
      if constexpr (kWithBiases)
        output = {add_bias(output.x, bias[half], factor.x), add_bias(output.y, bias[half], factor.y)};
      return ptx::to_bf16_pair(output.x, output.y);
    };
    ptx::store_transposed(to + j * 8 * OutputStage::kLineBytes, rounded(0), rounded(1));
  }
}

// Leaves the task's outputs in its output stage, at the cursor.
template <class Build, class Started>
MEGAMOE_DEVICE void multiply_task(const Pipeline& pipeline, StageCursor& cursor, MathThread self, const Task& task,
                                  BiasForm form, Started started) {
  const auto finish = [&]<class Sums, int kSlabs>(auto width, const Sums(&sums)[kSlabs]) MEGAMOE_INLINED {
    constexpr OutputStage kStage{width.value, kSlabs};
    cursor.fit(pipeline, kStage.size());
    pipeline.loaded().await(cursor.count);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s)
      write_slab<Build::has(kBiases), width.value>(sums[s], form, cursor.address, kStage, self.group * kSlabs + s,
                                                   self.rematerialized().thread);
  };
  Build::with_encoding(task.encoding, [&](auto encoding) MEGAMOE_INLINED {
    Build::MainLoop::template multiply<encoding.value>(pipeline, cursor, self, task, started, finish);
  });
  // A bulk copy will overwrite what was just stored.
  ptx::fence_proxy_shared();
  ptx::barrier_sync(kFirstGroupBarrier + self.group, kWarpgroupThreads);
}

// The shuffles tell the compiler that the fields are the same in every lane.
template <class Build>
MEGAMOE_DEVICE Task read_task(const Pipeline& pipeline, uint32_t count) {
  const WarpTeam warp;
  const Task& task = pipeline.task(count);
  return {Layer(warp.first(int(task.layer))),
          task.tile,
          0,
          warp.first(task.first_row),
          warp.first(task.num_rows),
          warp.first(task.first_block),
          warp.first(task.num_blocks),
          warp.first(task.k_blocks),
          false,
          0,
          Build::kMixesEncodings ? Encoding(warp.first(int(task.encoding))) : Encoding{},
          Build::has(kSharedExpert) && warp.first(task.is_shared)};
}

// Runs the loader's tasks until it finishes, calling epilogue(task, slab) for each slab. `source` is the loader's.
template <class Build, class Source, class Recorder, class Epilogue>
MEGAMOE_DEVICE void run_tasks(const Pipeline& pipeline, const Source& source, Recorder record, Epilogue epilogue) {
  const auto self = MathThread::self();
  auto cursor = StageCursor::start(pipeline);
  for (uint32_t count = 0;; ++count) {
    record(Activity::kAwaitOperands);
    pipeline.posted().await(count);
    Task task = read_task<Build>(pipeline, count);
    if (task.num_rows == 0) return pipeline.stored().arrive(count);
    if (task.k_blocks > 0) {
      const auto form = BiasForm::of(source.operands(task).weights);
      multiply_task<Build>(pipeline, cursor, self, task, form, [&] {
        if (count > 0) record(task.layer == Layer::kUp ? Activity::kGemm1 : Activity::kGemm2, task.tile);
      });
      task = read_task<Build>(pipeline, count);  // again, which keeps it out of the main loop's registers
    } else {
      pipeline.loaded().await(cursor.count);  // Every phase needs a wait before its barrier is used again.
    }
    if (count > 0) record(task.layer == Layer::kUp ? Activity::kActivate : Activity::kPush, task.tile);

    const OutputStage stage = task.output_stage();
    const int num_tokens = count > 0 ? task.num_rows : 0;  // The first task only prefetches code.
#pragma unroll 1
    for (int slab = self.group * task.num_blocks; slab < (self.group + 1) * task.num_blocks; ++slab)
      epilogue(task, OutputSlab{cursor.address + stage.slab_at(slab), cursor.address + stage.tags_at(),
                                task.first_block * kBlockRows + slab * kSlabRows, num_tokens, self.rematerialized().thread});
    __syncwarp();
    pipeline.consumed().arrive(cursor.count);
    pipeline.stored().arrive(count);
    cursor.step(stage.size());
  }
}

}  // namespace megamoe::gemm
