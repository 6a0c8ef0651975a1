// One carrier's share of what a rank sends. Every carrier is given the same rows in the same order, and they take
// the pieces in turn, so that no one hands out work.
#pragma once

#include "relay/station.h"

namespace megamoe::relay {

template <class Station>
class Sender {
 public:
  MEGAMOE_INLINE explicit Sender(Station& at) : at_(at), next_piece_(at.index) {}

  // Rows of two arrays that are laid out alike. `to` is on the partner.
  struct Rows {
    void* to;
    const void* from;
    int row_bytes;
  };

  // For each i below `count`, sends row row_of(i), unless that is negative. Only this carrier's share is asked for.
  // It finds its rows first, and then waits for them by await_rows(). Returns false if that did.
  template <class RowOf, class AwaitRows>
  MEGAMOE_INLINE bool send(int hop, const Rows& rows, int count, RowOf row_of, AwaitRows await_rows) {
    const int per_row = pieces_in(rows), num_pieces = count * per_row, stride = at_.call.num_carriers();
    for (int first = next_piece_; first < num_pieces; first += stride * Station::Team::kSize) {
      const int piece = first + at_.team.lane() * stride, offer = piece < num_pieces ? row_of(piece / per_row) : -1;
      if (!await_rows()) return false;
      at_.team.for_each_offer(offer,
                              [&](int lane, int row) { put(hop, rows, row, (first + lane * stride) % per_row); });
    }
    next_piece_ = (next_piece_ + stride - num_pieces % stride) % stride;
    return true;
  }

  template <class T>
  MEGAMOE_INLINE void send_array(int hop, T* to, const T* from, int count) {
    send(hop, {to, from, int(count * sizeof(T))}, 1, [](int) { return 0; }, [] { return true; });
  }

  // Once the partner sees it, all that this carrier has sent there can be read.
  MEGAMOE_INLINE void signal(int hop, int step) {
    at_.team.sync();
    if (at_.leads()) {
      at_.link.fence();
      at_.link.signal(&at_.signals(at_.layout.back(hop)).steps[at_.index], at_.step_word(step), hop);
    }
    at_.team.sync();
    at_.bytes_sent += sizeof(uint64_t);
  }

 private:
  MEGAMOE_INLINE int pieces_in(const Rows& rows) const { return ceil_div(rows.row_bytes, at_.call.most_put_bytes); }

  MEGAMOE_INLINE void put(int hop, const Rows& rows, int row, int piece) {
    const int begin = piece * at_.call.most_put_bytes;
    const int num_bytes = lesser(at_.call.most_put_bytes, rows.row_bytes - begin);
    const size_t offset = size_t(row) * rows.row_bytes + begin;
    at_.link.put(static_cast<std::byte*>(rows.to) + offset, static_cast<const std::byte*>(rows.from) + offset,
                 num_bytes, hop);
    at_.bytes_sent += num_bytes;
  }

  Station& at_;
  int next_piece_;  // that is this carrier's, counted from the start of the next rows
};

}  // namespace megamoe::relay
