// The launchers of the backward pass's own kernels.
#pragma once

#include "kernels/launch.h"
#include "training/calls.h"

namespace megamoe::kernels {

void preload_training();

void launch(const training::ActivationGradientCall&, cudaStream_t);
void launch(const training::WeightGradientCall&, cudaStream_t);

}  // namespace megamoe::kernels
