// What the loader, a main loop and the CPU back end may ask of a token type and of a weight encoding.
#pragma once

#include <concepts>

#include "core/packing.h"
#include "core/team.h"

namespace megamoe {

// The type in which tokens travel between ranks and enter the tensor cores.
template <class T>
concept TokenType = requires(typename T::Code code, int k) {
  { T::kName } -> std::convertible_to<const char*>;      // as Python's table has it
  { T::kKBlockBytes } -> std::convertible_to<uint32_t>;  // of one token
  { T::position(k) } -> std::same_as<int>;               // where value k of a K block is stored
  { T::decode(code) } -> std::same_as<float>;
};

// In device code an encoding also has a `Fragment`, which is a thread's share of one slab of one K block:
//   load(block, slab, thread)         from shared memory
//   expand(step, a)                   gives the A operand of one of kSteps
//   load_scale(block, slab, thread)   only with kScalesEachKBlock
template <class F>
concept WeightFormat = TokenType<typename F::Tokens> &&
                       requires(const uint8_t* block, int row, typename F::Tokens::Code* codes, PackCall call) {
                         { F::kId } -> std::convertible_to<Encoding>;
                         { F::kName } -> std::convertible_to<const char*>;  // as Python's table has it
                         { F::kBlockBytes } -> std::convertible_to<uint32_t>;
                         // Whether each K block's products are scaled as they join the sum. If not, the row's scale is
                         // the only one.
                         { F::kScalesEachKBlock } -> std::convertible_to<bool>;
                         // Whether a block starts with its rows as the tensor cores read them from shared memory.
                         { F::kHasOperandLayout } -> std::convertible_to<bool>;
                         // Whether narrow tiles gain from taking two blocks at once: see Pairing.
                         { F::kPairsBlocks } -> std::convertible_to<bool>;
                         // Called for the upper row of a pair first.
                         F::pack_row(SoloTeam(), call, PackedRow());
                         // Writes a row of one block in the tokens' type and order, exactly, and returns the K block's
                         // scale.
                         { F::decode(block, row, codes) } -> std::same_as<float>;
                       };

constexpr int kSteps = 4, kStepK = kBlockK / kSteps;  // instructions of the tensor cores in a K block

}  // namespace megamoe
