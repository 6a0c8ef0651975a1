// The collective transport's messages, which Python moves with an all-to-all. docs/scaling.md describes them.
// A token travels to a rank as a line, and that rank replies with a row of results for each slot that it owns.
#pragma once

#include "core/calls.h"

namespace megamoe {

struct SendCounts {
  int lines, results;
};

// Leads a fixed message. If the sender is not in a graph, the receiver's SendCounts of each chunk follows.
struct Header {
  int num_tokens;
  int in_graph;
  Identity identity;
};

// A line is the token's staged codes, as an outbox has them, then a LineHeader and a Choice for each slot.
// If no choice is used, the rest is never written or read. It has room for the buffer's widest token type whatever the
// call's, so that even ranks that are out of step send what their peers expect.
struct LineHeader {
  float scale;
  Home reply;  // the sender, and the row of its reply that takes the token's first result
};

struct Choice {
  int expert;  // among the receiver's, or -1
  float weight;
};

struct Lines {
  std::byte* first;
  int hidden, topk, value_bytes;

  MEGAMOE_INLINE int code_bytes() const { return padded_k(hidden) * value_bytes; }
  MEGAMOE_INLINE int line_bytes() const {
    return round_up<int>(code_bytes() + sizeof(LineHeader) + topk * sizeof(Choice), kChunkBytes);
  }
  MEGAMOE_INLINE uint8_t* codes(int line) const {
    return reinterpret_cast<uint8_t*>(first) + size_t(line) * line_bytes();
  }
  MEGAMOE_INLINE LineHeader* line_header(int line) const {
    return reinterpret_cast<LineHeader*>(codes(line) + code_bytes());
  }
  MEGAMOE_INLINE Choice* choices(int line) const { return reinterpret_cast<Choice*>(line_header(line) + 1); }

  // Of the line's first `count` choices.
  MEGAMOE_INLINE int num_used(int line, int count) const {
    int used = 0;
    for (int choice = 0; choice < count; ++choice) used += choices(line)[choice].expert >= 0;
    return used;
  }
};

// The same on every rank.
struct MessageFormat {
  Shape shape;
  int decode_tokens, chunk_tokens;

  MEGAMOE_INLINE Lines lines(std::byte* first) const { return {first, shape.hidden, shape.topk, shape.value_bytes}; }
  MEGAMOE_INLINE int max_chunks() const { return ceil_div(shape.max_tokens, chunk_tokens); }
  MEGAMOE_INLINE bool has_chunks() const { return shape.max_tokens > decode_tokens; }
  MEGAMOE_INLINE int header_bytes() const {
    return sizeof(Header) + (has_chunks() ? max_chunks() * sizeof(SendCounts) : 0);
  }
  MEGAMOE_INLINE int header_lines() const { return ceil_div(header_bytes(), lines(nullptr).line_bytes()); }
  MEGAMOE_INLINE int fixed_lines() const { return header_lines() + decode_tokens; }

  // Of the fixed messages to or from all ranks, which lie end to end.
  MEGAMOE_INLINE Header* header(const Lines& all, int peer) const {
    return reinterpret_cast<Header*>(all.codes(peer * fixed_lines()));
  }
  MEGAMOE_INLINE SendCounts* chunk_counts(const Lines& all, int peer) const {
    return reinterpret_cast<SendCounts*>(header(all, peer) + 1);
  }
  MEGAMOE_INLINE int fixed_line(int peer, int token) const { return peer * fixed_lines() + header_lines() + token; }
};

// Where each rank's part of an all-to-all begins, and then where the last one's ends.
struct Splits {
  int first[kMaxRanks + 1];

  // -1 past the part's end, where garbage from an aborted exchange or ids that change during a call could lead.
  MEGAMOE_INLINE int at(int peer, int index) const {
    return uint32_t(index) < uint32_t(first[peer + 1] - first[peer]) ? first[peer] + index : -1;
  }
};

// A rank's own tokens in one call.
struct Batch {
  MessageFormat format;
  int rank;
  bool quantizes;  // whether the call's token type has scales
  TokenRows x;
  Routing routing;
  SendCounts* places;  // [peer][token]: what that peer gets of the chunk's earlier tokens
  IdentitySource identity_source;

  MEGAMOE_INLINE Identity identity() const {
    return identity_source.identity(rank * format.shape.local_experts, format.shape.num_experts);
  }
  MEGAMOE_INLINE SendCounts& place(int peer, int token) const {
    return places[size_t(peer) * routing.num_tokens + token];
  }

  // Among the peer's experts, or -1.
  MEGAMOE_INLINE int expert_on(int peer, int token, int choice) const {
    const Shape& shape = format.shape;
    const uint64_t expert = uint64_t(routing.id(token * shape.topk + choice)) - peer * shape.local_experts;
    return expert < uint64_t(shape.local_experts) ? int(expert) : -1;
  }
  // Of the token's first `count` slots.
  MEGAMOE_INLINE int slots_on(int peer, int token, int count) const {
    int slots = 0;
    for (int choice = 0; choice < count; ++choice) slots += expert_on(peer, token, choice) >= 0;
    return slots;
  }
  MEGAMOE_INLINE SendCounts send_counts(int peer, int token) const {
    const int slots = slots_on(peer, token, format.shape.topk);
    return {slots > 0, slots};
  }
};

// The tokens of one exchange. A fixed one has room for any routing, and a chunk has no gaps.
struct Payload {
  Batch batch;
  int first_token, num_tokens;
  bool is_fixed;
  Splits lines, results;  // of a chunk

  // Among all the rows that come back, or -1 for an unused slot.
  MEGAMOE_INLINE int result_row(int token, int choice) const {
    const Shape& shape = batch.format.shape;
    const int64_t id = batch.routing.id(token * shape.topk + choice);
    if (!is_used(id, shape)) return -1;
    const int peer = int(id) / shape.local_experts;
    if (is_fixed) return (peer * batch.format.decode_tokens + token) * shape.topk + choice;
    return results.at(peer, batch.place(peer, token).results + batch.slots_on(peer, token, choice));
  }
};

}  // namespace megamoe
