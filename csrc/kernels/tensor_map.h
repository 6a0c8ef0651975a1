// Describes tensors that are read in place to the GPU's copy unit.
#pragma once

#include "core/matrix_view.h"
#include "formats/table.h"
#include "kernels/runtime.h"

namespace megamoe::kernels {

// Of BF16 values. It holds only their address and sizes, so it sees every later change to them.
inline TensorMap encode(const void* values, MatrixView view, int num_dimensions = MatrixView::kDimensions) {
  static const auto encode_tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  for (uint64_t& stride : view.strides) stride *= sizeof(Bf16);
  constexpr uint32_t kEveryElement[MatrixView::kDimensions] = {1, 1, 1, 1};
  CUtensorMap encoded;
  const CUresult status = encode_tiled(
      &encoded, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, num_dimensions, const_cast<void*>(values), view.sizes.data(),
      view.strides.data(), view.box.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("megamoe could not describe a tensor to the driver: error " + std::to_string(status));
  return bits_as<TensorMap>(encoded);
}

// Leaves `map` alone for packed weights.
inline void describe(const PackedWeights& weights, int num_experts, TensorMap& map) {
  if (!weights.blocks || !(feature_of(weights.encoding) & kEncodingsFrom<BlockSource::kInPlace>)) return;
  const bool is_transposed = feature_of(weights.encoding) & kTransposedEncodings;
  map = encode(weights.blocks, MatrixView::of(weights, is_transposed, num_experts, kLineBytes / sizeof(Bf16)));
}

}  // namespace megamoe::kernels
