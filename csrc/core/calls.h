// The arguments of each operation.
// Python has checked every tensor: it is contiguous, aligned to 16 bytes and of the right size.
#pragma once

#include "core/activation.h"
#include "core/arithmetic.h"
#include "core/packing.h"
#include "core/rank.h"
#include "core/replicas.h"
#include "core/schedule.h"
#include "core/timeline.h"
#include "core/weight_prefetch.h"

namespace megamoe {

enum class TokenFormat : int {
  kBf16,
  kFp8Ue8m0,  // an exponent byte each 32
  kFp8Fp32,   // a float each 128
};

// Row-major [rows][k], with four bytes of scales for each K block, the last one too if it is half full.
struct TokenRows {
  const void* values;
  const void* scales;
  TokenFormat format;
  int k;

  MEGAMOE_INLINE uint32_t row_bytes() const { return k * (format == TokenFormat::kBf16 ? sizeof(Bf16) : sizeof(Fp8)); }

  MEGAMOE_INLINE const uint32_t* scale_words(int row) const {
    return static_cast<const uint32_t*>(scales) + size_t(row) * uint32_t(k_blocks_in(k));
  }
  MEGAMOE_INLINE float group_scale(int row, int group) const {
    if (format == TokenFormat::kFp8Fp32) return bits_as<float>(scale_words(row)[group / (kBlockK / kGroupK)]);
    return exponent_to_scale(reinterpret_cast<const uint8_t*>(scale_words(row))[group]);
  }
};

// Only the values up to a row's own I may be read.
MEGAMOE_INLINE TokenRows ring_activations(const Rank& rank) {
  return {rank.own(rank.layout.activations), rank.own(rank.layout.activation_exponents), TokenFormat::kFp8Ue8m0,
          padded_k(rank.shape.widest_intermediate)};
}

struct Routing {
  const void* ids;
  bool ids_are_64_bit;
  const float* weights;
  int num_tokens;

  // A negative 32-bit id comes out as a large one, which is just as unused, and needs no branch on the width.
  MEGAMOE_INLINE int64_t id(int slot) const {
    const uint32_t* words = static_cast<const uint32_t*>(ids) + (uint32_t(slot) << ids_are_64_bit);
    return words[0] | uint64_t(ids_are_64_bit ? words[1] : 0) << 32;
  }
};

MEGAMOE_INLINE bool is_used(int64_t id, const Shape& shape) { return uint64_t(id) < uint64_t(shape.num_experts); }

// Rows sorted by expert, each expert starting at a multiple of kRowAlignment.
struct Grouping {
  const int* rows_per_expert;
  int num_experts;
  int max_rows;

  template <class Team>
  MEGAMOE_INLINE int padded_rows(const Team& team) const {
    uint32_t rows = 0;
    for (int e = team.lane(); e < num_experts; e += Team::kSize)
      rows = lesser<uint32_t>(rows + round_up(clamped(rows_per_expert[e], 0, max_rows), kRowAlignment), max_rows);
    return team.max(lesser<uint32_t>(team.sum_before(rows, max_rows) + rows, max_rows));
  }

  template <class Team>
  MEGAMOE_INLINE void tile(const Team& team, const TileTable& table, TileLimit limit = {}) const {
    table.build(team, max_rows, limit, [&](int expert) { return rows_per_expert[expert]; });
  }
};

// A rank's own tokens.
struct Inputs {
  TokenRows x;
  Routing routing;
  InputJobs jobs;

  static Inputs of(const Rank& rank, const TokenRows& x, const Routing& routing, bool quantizes) {
    return {x, routing, InputJobs::of(rank.shape, routing.num_tokens, rank.num_workers, quantizes)};
  }
};

// The shared expert's results, which a token's sum takes last.
struct SharedRows {
  const Bf16* rows = nullptr;    // [token][H], or null. They may be the output itself.
  const float* gates = nullptr;  // [token], or null for ones

  MEGAMOE_INLINE float gate(int token) const { return gates ? gates[token] : 1; }
};

struct FusedCall {
  Inputs inputs;
  TileEstimate estimate;
  WeightPrefetch prefetch = {};  // The GPU's back end fills this in.
  PackedWeights up, down;
  Activation activation;
  Bf16* y;
  int* statistics;  // may be null
  Timeline timeline;
  PackedWeights shared_up = {}, shared_down = {};  // one expert, or no blocks
  SharedRows shared = {};                          // y if this call runs that expert, or else what an earlier one left
  IdentitySource identity_source = {};
  TensorMap maps[2][2] = {};  // [is shared][layer]

  MEGAMOE_INLINE const PackedWeights& weights(Layer layer, bool is_shared) const {
    if (is_shared) return layer == Layer::kUp ? shared_up : shared_down;
    return layer == Layer::kUp ? up : down;
  }
  MEGAMOE_INLINE bool has_shared() const { return shared_up.blocks; }
  MEGAMOE_INLINE int shared_rows() const { return has_shared() ? inputs.routing.num_tokens : 0; }

  // The shared expert's results wait in y for the sum. After a failed wait a home may be anything.
  MEGAMOE_INLINE Bf16* shared_result_row(Home home) const {
    return y + size_t(lesser(home.slot(), inputs.routing.num_tokens - 1)) * uint32_t(down.num_rows);
  }
  // For the last worker to leave a failed call, whose sums did not wait for those results to be stored.
  template <class Team>
  MEGAMOE_INLINE void mark_failed(const Team& team) const {
    constexpr uint64_t kFourNans = kBf16Nan * 0x0001000100010001u;
    MEGAMOE_ROLLED
    for (size_t at = team.lane(); at < size_t(shared_rows()) * down.num_rows / 4; at += Team::kSize)
      reinterpret_cast<uint64_t*>(y)[at] = kFourNans;
  }
};

struct DispatchCall {
  TokenId tokens;
  Inputs inputs;
  Inbox inbox;
  int* rows_per_expert;
  int* statistics;  // may be null
  IdentitySource identity_source = {};

  // A count that no healthy call returns, and that the later steps read as no rows.
  template <class Team>
  MEGAMOE_INLINE void mark_failed(const Team& team, int num_experts) const {
    for (int e = team.lane(); e < num_experts; e += Team::kSize) rows_per_expert[e] = -1;
  }
};

struct StageCall {
  TokenId tokens;
  TokenRows x;
  int num_rows;
  StagedRows out;
};

struct GemmCall {
  StagedRows tokens;
  PackedWeights weights;
  Grouping grouping;
  Bf16* out;
  int num_workers;
  const float* bias_factors = nullptr;  // for each row of `tokens`, padding included; null for ones
  TensorMap map = {};
};

struct SwigluCall {
  TokenId tokens;
  const Bf16* gate_up;  // or the one projection that an ungated activation has
  const float* routing_weights;
  int intermediate;
  Grouping grouping;
  Activation activation;
  StagedRows out;

  MEGAMOE_INLINE int up_at() const { return activation.is_gated() ? intermediate : 0; }
  MEGAMOE_INLINE const Bf16* gates(int row) const { return gate_up + size_t(row) * (up_at() + intermediate); }
};

struct CombineCall {
  const Bf16* rows;
  const Home* homes;
  Grouping grouping;
  Routing routing;
  Bf16* y;
  SharedRows shared = {};
};

struct IdMapping {
  Routing logical;
  int topk;
  int rank;  // Shifts the turns, or every rank's first token would go to the same replica.
  int* physical;

  MEGAMOE_INLINE int num_slots() const { return logical.num_tokens * topk; }
  MEGAMOE_INLINE uint32_t turn(int slot) const { return slot / topk + rank; }
};

struct MapCall {
  IdMapping ids;
  ReplicaTable table;

  MEGAMOE_INLINE void map(int slot) const { ids.physical[slot] = table.pick(ids.logical.id(slot), ids.turn(slot)); }
};

// The same mapping straight from a placement, so that there is no table to go stale.
struct PlaceCall {
  IdMapping ids;
  Placement placement;
  uint32_t* digest;
};

struct HandshakeCall {
  uint64_t nonce;
  uint64_t* echoes;  // [peer]
};

}  // namespace megamoe
