// The math warps' loop: multiply, round to BF16, transpose through shared memory, and hand each
// slab's outputs to an epilogue.
#pragma once

#include "device/recorder.cuh"
#include "epilogue/round.cuh"
#include "gemm/build.cuh"
#include "gemm/pipeline.cuh"

namespace megamoe::gemm {

using epilogue::BiasForm;
using epilogue::OutputSlab;

// Leaves the task's outputs in its output stage, at the cursor.
template <class Build, class Started>
MEGAMOE_DEVICE void multiply_task(const Pipeline& pipeline, StageCursor& cursor, MathThread self, const Task& task,
                                  BiasForm form, Started started) {
  const auto finish = [&]<class Sum, int kSlabs>(auto width, const Sum(&accumulators)[kSlabs]) MEGAMOE_INLINED {
    constexpr OutputStage kStage{width.value, kSlabs};
    cursor.fit(pipeline, kStage.size());
    pipeline.loaded().await(cursor.count);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s)
      epilogue::write_slab<Build::Tokens::kHasScales, Build::has(kBiases), width.value>(
          accumulators[s], form, cursor.address, kStage, self.group * kSlabs + s, self.rematerialized().thread);
  };
  with_format<Build::kFeatures>(task.encoding, [&]<class Format>(Format) MEGAMOE_INLINED {
    Build::MainLoop::template multiply<typename Build::template Built<Format>>(pipeline, cursor, self, task, started,
                                                                               finish);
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
  return {.layer = Layer(warp.first(int(task.layer))),
          .tile = task.tile,
          .first_row = warp.first(task.first_row),
          .num_rows = warp.first(task.num_rows),
          .first_block = warp.first(task.first_block),
          .num_blocks = warp.first(task.num_blocks),
          .k_blocks = warp.first(task.k_blocks),
          .encoding = Build::kMixesEncodings ? Encoding(warp.first(int(task.encoding))) : Build::kFirstEncoding,
          .is_shared = Build::has(kSharedExpert) && warp.first(task.is_shared)};
}

// Runs the loader's tasks until it finishes, calling consume(task, slab) for each slab. `source` is the loader's.
template <class Build, class Source, class Recorder, class Epilogue>
MEGAMOE_DEVICE void run_tasks(const Pipeline& pipeline, const Source& source, Recorder record, Epilogue consume) {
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

    const OutputStage stage = task.output_stage<Build>();
    const int num_tokens = count > 0 ? task.num_rows : 0;  // The first task only prefetches code.
#pragma unroll 1
    for (int slab = self.group * task.num_blocks; slab < (self.group + 1) * task.num_blocks; ++slab)
      consume(task, OutputSlab{.lines = cursor.address + stage.slab_at(slab),
                               .tags = cursor.address + stage.tags_at(),
                               .first_weight_row = task.first_block * kBlockRows + slab * kSlabRows,
                               .num_tokens = num_tokens,
                               .thread = self.rematerialized().thread});
    __syncwarp();
    pipeline.consumed().arrive(cursor.count);
    pipeline.stored().arrive(count);
    cursor.step(stage.size());
  }
}

}  // namespace megamoe::gemm
