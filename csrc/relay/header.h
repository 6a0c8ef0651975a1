// A header carries a rank's stamped words to a node: its offsets for each rank there, and its identity.
// It goes ahead of the tokens, so that the kernels there plan their work and load weights meanwhile.
#pragma once

#include "relay/station.h"

namespace megamoe::relay {

template <class Station>
MEGAMOE_INLINE bool send_header(Station& at, int hop) {
  const Layout& layout = at.layout;
  const int own = at.rank.index, per_rank = at.shape.local_experts + 1, back = layout.back(hop);
  uint64_t* header = at.header(layout.headers_out, hop);
  bool is_whole = true;
  for (int i = at.team.lane(); i < layout.header_words; i += Station::Team::kSize) {
    const uint64_t* word =
        i < layout.offset_words
            ? at.route_offset(layout.first_of_node(at.partner(hop)) + i / per_rank, own, i % per_rank)
            : at.protocol().identity_words(own, own) + i - layout.offset_words;
    is_whole &= at.wait_for_word(word, own, header[i]);
  }
  if (!at.team.all(is_whole)) return false;
  const size_t num_bytes = layout.header_words * sizeof(uint64_t);
  at.link.put_with_signal(at.header(layout.headers_in, back), header, num_bytes, &at.signals(back).header, at.number,
                          hop);
  at.bytes_sent += num_bytes + sizeof(Signals::header);
  return true;
}

// Writes a partner's words on every rank of this node. The wait for its stamp shows a call of another kind.
template <class Station>
MEGAMOE_INLINE bool receive_header(const Station& at, int hop) {
  using Memory = typename Station::Memory;
  const Layout& layout = at.layout;
  const int source = at.partner(hop), per_rank = at.shape.local_experts + 1;
  const bool has_arrived = at.await(WaitSite::kPeerRouting, [&] {
    at.pass_on_alert();
    return PollResult{at.link.have_reached(&at.signals(hop).header, 1, at.number), 0, source};
  });
  if (!has_arrived) return false;
  const uint64_t* header = at.header(layout.headers_in, hop);
  for (int i = at.team.lane(); i < layout.offset_words; i += Station::Team::kSize) {
    if (at.stamp.kind() == CallKind::kDispatch) at.header(layout.headers_kept, hop)[i] = header[i];
    Memory::store_relaxed(at.route_offset(at.neighbour(i / per_rank), source, i % per_rank), header[i]);
  }
  for (int i = at.team.lane(); i < layout.ranks_per_node * Identity::kWords; i += Station::Team::kSize) {
    uint64_t* identity = at.protocol().identity_words(at.neighbour(i / Identity::kWords), source);
    Memory::store_relaxed(identity + i % Identity::kWords, header[layout.offset_words + i % Identity::kWords]);
  }
  const uint32_t theirs = header[0] >> 32;
  return at.await(WaitSite::kPeerRouting, [&] { return PollResult{theirs == at.stamp.bits, theirs, source}; });
}

}  // namespace megamoe::relay
