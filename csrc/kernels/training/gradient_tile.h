// The part of one expert's weight gradient that a block sums: some lines of the outputs, by some lines of the inputs.
#pragma once

#include "training/calls.h"

namespace megamoe::training {

class GradientTile {
  const WeightGradientCall& call_;

  MEGAMOE_INLINE static int count_across(const WeightGradientCall& call) {
    return ceil_div(call.inputs.num_lines(), kInputLines);
  }

 public:
  static constexpr int kOutputLines = 2, kInputLines = 4;
  int expert, first_row, num_rows, first_output_line, first_input_line;

  // Of one expert.
  MEGAMOE_INLINE static int count(const WeightGradientCall& call) {
    return ceil_div(call.outputs.num_lines(), kOutputLines) * count_across(call);
  }

  MEGAMOE_INLINE GradientTile(const WeightGradientCall& call, int expert, int index)
      : call_(call),
        expert(expert),
        first_row(call.experts.begin(expert)),
        num_rows(call.experts.count(expert)),
        first_output_line(index / count_across(call) * kOutputLines),
        first_input_line(index % count_across(call) * kInputLines) {}

  MEGAMOE_INLINE bool has_output_line(int i) const { return first_output_line + i < call_.outputs.num_lines(); }
  MEGAMOE_INLINE bool has_input_line(int i) const { return first_input_line + i < call_.inputs.num_lines(); }

  // Where one of the expert's rows lies. Those past its last must count as zeros.
  struct Places {
    int output, input;
    bool exists;
  };

  MEGAMOE_INLINE Places places(int row) const {
    if (row >= num_rows) return {0, 0, false};
    return {call_.outputs.places[first_row + row], call_.inputs.places[first_row + row], true};
  }

  // Calls run(part, address) for that chunk of each of a row's lines. The outputs are the first parts.
  template <class Run>
  MEGAMOE_INLINE void for_each_chunk(Places places, int chunk, Run run) const {
    MEGAMOE_UNROLLED
    for (int i = 0; i < kOutputLines; ++i)
      if (has_output_line(i)) run(i, call_.outputs.rows.chunk(first_output_line + i, places.output, chunk));
    MEGAMOE_UNROLLED
    for (int i = 0; i < kInputLines; ++i)
      if (has_input_line(i)) run(kOutputLines + i, call_.inputs.rows.chunk(first_input_line + i, places.input, chunk));
  }
};

}  // namespace megamoe::training
