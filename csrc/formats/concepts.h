// What the loader, a main loop and the CPU back end may ask of a token type and of a weight encoding.
#pragma once

#include <concepts>

#include "core/packing.h"
#include "core/team.h"

namespace megamoe {

// The type in which tokens travel between ranks and enter the tensor cores.
template <class T>
concept TokenType = requires(typename T::Code code, int k) {
  { T::kId } -> std::convertible_to<TokenId>;
  { T::kName } -> std::convertible_to<const char*>;  // as Python's table has it
  // Whether a row is quantized under a scale. If not, BF16 rows are staged by copying them.
  { T::kHasScales } -> std::convertible_to<bool>;
  { T::position(k) } -> std::same_as<int>;  // where value k of a K block is stored
  { T::decode(code) } -> std::same_as<float>;
};

// Which scales a sum needs, beside the one of its row.
enum class Scaling {
  kNone,
  kEachBlock,  // A K block's products are scaled as they join the sum.
  kEachPass,   // The same, after a pass over the K block for each different scale among a row's groups.
};

// A row of one K block of packed weights.
struct BlockRow {
  const PackedWeights& weights;
  int expert, row, k_block;

  template <class Format>
  const uint8_t* block() const {
    return weights.block<Format>(expert, row / kBlockRows, k_block);
  }
  int row_in_block() const { return row % kBlockRows; }
};

// What most encodings answer.
struct FormatDefaults {
  static constexpr BlockSource kSource = BlockSource::kPacked;
  static constexpr Scaling kScaling = Scaling::kNone;
  // Whether tiles gain from taking two blocks at once: see Pairing.
  static constexpr bool kPairsBlocks = false;
  static constexpr bool kHasLargeBlocks = false;  // Those are bound by HBM for longer, so pairs pay later.
  static constexpr int kExtraMemoryShare = 0;     // stages in flight, beyond those that the schedule gives an item
  static constexpr bool kIsTransposed = false;    // of weights that are read in place
};

// In device code an encoding also has a `Fragment`, which is a thread's share of one slab of one K block:
//   load(block, slab, thread)         from shared memory. With groups, it also takes a window and a level.
//   expand(step, a)                   gives the A operand of one of kSteps
//   load_scale(block, slab, thread)   with Scaling::kEachBlock, whose block must be an OperandBlock
//   next_pass(), has_passes_left()    with Scaling::kEachPass
// Unless it is read in place, it has pack_row(team, call, row), which is called for the upper row of a pair first.
template <class F>
concept WeightFormat =
    TokenType<typename F::Tokens> && std::derived_from<F, FormatDefaults> && requires(BlockRow at, float* values) {
      { F::kId } -> std::convertible_to<Encoding>;
      { F::kName } -> std::convertible_to<const char*>;  // as Python's table has it
      { F::kBlockBytes } -> std::convertible_to<uint32_t>;
      // Writes what the tensor cores would be given, in the tokens' order, and returns the K block's scale.
      { F::decode(at, values) } -> std::same_as<float>;
    };

constexpr int kSteps = 4, kStepBytes = kLineBytes / kSteps;  // instructions of the tensor cores in a K block

}  // namespace megamoe
