// The call that turns stored rows into packed weights.
#pragma once

#include "core/weight_layout.h"

namespace megamoe {

// A row's place in the packed weights, and among the rows that the call brings.
struct PackedRow {
  int expert, row, source_row;
};

struct PackCall {
  const uint8_t* codes;  // [experts][num_rows][...], as the encoding's file describes them
  const void* scales;
  const uint8_t* zero_points;  // in the scales' shape, or null
  const float* factors;        // [experts][num_rows], or null
  int num_experts;
  // A run of an expert's rows, in multiples of 64. The bytes of the other rows are left as they are.
  int first_row, num_rows;
  PackedWeights packed;  // with the true K. Its padding must be zeros already.

  // A unit of work is two rows eight apart. One thread multiplies both, so an encoding may let them share bytes.
  MEGAMOE_INLINE int64_t num_row_pairs() const { return int64_t(num_experts) * packed.num_rows / 2; }

  MEGAMOE_INLINE size_t index_of(PackedRow at) const { return size_t(at.expert) * num_rows + at.source_row; }
  MEGAMOE_INLINE float factor(PackedRow at) const { return factors ? factors[index_of(at)] : 1; }
};

}  // namespace megamoe
