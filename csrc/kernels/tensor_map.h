// Describes weights that are read in place to the GPU's copy unit.
#pragma once

#include "core/matrix_view.h"
#include "formats/table.h"
#include "kernels/runtime.h"

namespace megamoe::kernels {

// Leaves `map` alone for other weights. It holds only their address and sizes, so it sees every later change to them.
inline void describe(const PackedWeights& weights, int num_experts, TensorMap& map) {
  if (!weights.blocks || !(feature_of(weights.encoding) & kEncodingsFrom<BlockSource::kInPlace>)) return;
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  static_assert(sizeof(CUtensorMap) == sizeof(TensorMap));
  const bool is_transposed = feature_of(weights.encoding) & kTransposedEncodings;
  auto view = MatrixView::of(weights, is_transposed, num_experts, kLineBytes / sizeof(Bf16));
  for (uint64_t& stride : view.strides) stride *= sizeof(Bf16);
  constexpr uint32_t kEveryElement[MatrixView::kDimensions] = {1, 1, 1, 1};
  CUtensorMap encoded;
  const CUresult status =
      encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, MatrixView::kDimensions, weights.blocks, view.sizes.data(),
             view.strides.data(), view.box.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("megamoe could not describe its weights to the driver: error " + std::to_string(status));
  map = bits_as<TensorMap>(encoded);
}

}  // namespace megamoe::kernels
