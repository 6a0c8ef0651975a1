// Which layer a rank is running. Ranks exchange this in every call, since the wrong layer's experts would give a
// result that looks like any other.
#pragma once

#include "core/portable.h"

namespace megamoe {

// The values of Identity::experts that are no placement's digest.
constexpr uint32_t kInvalidPlacement = UINT32_MAX;
constexpr uint32_t kOtherRanksExperts = UINT32_MAX - 1;

struct Identity {
  static constexpr int kWords = 4, kOrdinalBits = 15;
  struct Words {
    int at[kWords];
  };

  uint32_t tag_low, tag_high;
  uint32_t ordinal : kOrdinalBits;     // of a MegaMoE among those made on its buffer, from 1; 0 for any other caller
  uint32_t num_layers : kOrdinalBits;  // made on the buffer so far
  uint32_t token_type : 32 - 2 * kOrdinalBits;
  uint32_t experts;  // the digest of the placement, which is 0 if each expert is in the slot of its number

  MEGAMOE_INLINE int64_t tag() const { return uint64_t(tag_high) << 32 | tag_low; }
  // Where one rank has made a layer that another has not, their ordinals say nothing.
  MEGAMOE_INLINE bool is_other_layer(const Identity& other) const {
    return ordinal != other.ordinal && num_layers == other.num_layers;
  }
  // Every rank compares each identity with rank 0's, so all reach the same verdict.
  MEGAMOE_INLINE bool agrees_with(const Identity& first) const {
    return tag() == first.tag() && !is_other_layer(first) && token_type == first.token_type &&
           experts == first.experts && experts < kOtherRanksExperts;
  }
};

// What the host knows of a call's identity. The rest is in tensors, which may change under a captured graph.
struct IdentitySource {
  int64_t tag = 0;
  uint16_t ordinal = 0, num_layers = 0, token_type = 0;
  const uint32_t* placement_digest = nullptr;
  const int64_t* slots = nullptr;  // a MegaMoE's: the first slot that its state holds, and the number on all ranks

  MEGAMOE_INLINE Identity identity(int first_slot, int num_slots) const {
    uint32_t experts = placement_digest ? *placement_digest : 0;
    if (slots && (slots[1] == num_slots) & (slots[0] != first_slot)) experts = kOtherRanksExperts;
    return {uint32_t(tag), uint32_t(tag >> 32), ordinal, num_layers, token_type, experts};
  }
};

}  // namespace megamoe
