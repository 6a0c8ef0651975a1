// The sizes of a layer, and their limits.
#pragma once

#include "core/portable.h"

namespace megamoe {

constexpr int kMaxRanks = 64;
constexpr int kMaxExperts = 2048;
constexpr int kMaxTopk = 32;
constexpr int kMaxFeatures = 16384;
constexpr int kSlotBits = 24;  // Keeps the rows of kMaxRanks ranks within an int.
constexpr int kMaxSlots = 1 << kSlotBits;

constexpr int kGroupK = 32;          // values that share a microscaling exponent
constexpr int kBlockK = 128;         // values of K in a K block of 8-bit tokens
constexpr int kRowAlignment = 8;     // An expert's rows start at a multiple of this.
constexpr int kMaxTileRows = 256;    // the widest wgmma
constexpr int kLeastTileRows = 128;  // No main loop cuts its tiles shorter.

constexpr int kMaxRows = kMaxRanks * kMaxSlots + kMaxExperts * kRowAlignment;

// H and I may end halfway through a K block, which tokens and weights alike then fill with zeros.
constexpr int kFeatureStep = kBlockK / 2;
MEGAMOE_INLINE constexpr int k_blocks_in(int k) { return ceil_div<uint32_t>(k, kBlockK); }
MEGAMOE_INLINE constexpr int padded_k(int k) { return round_up<uint32_t>(k, kBlockK); }

// A slot is one (token, choice) pair, numbered token * topk + choice on the token's home rank.
// A row is a slot on the rank that owns its expert.
struct Shape {
  int num_ranks;
  int num_experts;
  int local_experts;  // num_experts / num_ranks
  int max_tokens;
  int topk;
  int hidden;
  int intermediate;
  int widest_intermediate = intermediate;  // of a routed or a shared expert
  int value_bytes = 1;                     // of the widest token type that the buffer has room for

  MEGAMOE_INLINE int max_slots() const { return max_tokens * topk; }

  // Rows, padding included, when every slot of every rank goes to one rank.
  MEGAMOE_INLINE int max_rows() const {
    const int slots = num_ranks * max_slots();
    return round_up(slots + lesser(slots, local_experts) * (kRowAlignment - 1), kRowAlignment);
  }
  MEGAMOE_INLINE int max_rows_with_shared() const { return max_rows() + round_up(max_tokens, kRowAlignment); }
};

// Where a row's result goes.
struct Home {
  uint32_t bits;

  MEGAMOE_INLINE static Home of(int rank, int slot) { return {uint32_t(rank << kSlotBits | slot)}; }
  MEGAMOE_INLINE int rank() const { return bits >> kSlotBits; }
  MEGAMOE_INLINE int slot() const { return bits & (kMaxSlots - 1); }
};

}  // namespace megamoe
