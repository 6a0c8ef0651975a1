// The launchers of the collective transport's kernels.
#pragma once

#include "collective/calls.h"
#include "kernels/launch.h"

namespace megamoe::kernels {

void preload_messages();

void launch(const PlanCall&, cudaStream_t);
void launch(const WriteLinesCall&, cudaStream_t);
void launch(const ReadLinesCall&, cudaStream_t);
void launch(const ReplyCall&, cudaStream_t);
void launch(const SumRepliesCall&, cudaStream_t);
void launch(const CountCall&, cudaStream_t);
void launch(const FillNanCall&, cudaStream_t);

}  // namespace megamoe::kernels
