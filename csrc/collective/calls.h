// The operations that write and read the collective transport's messages, for every back end.
#pragma once

#include "collective/messages.h"
#include "core/watchdog.h"
#include "formats/fp8_tokens.h"

namespace megamoe {

// The calls below that have run() are num_jobs() independent jobs, each for a team. `Rows` is the back end's
// stage(x, token, codes), which returns the scale, and copy(from, hidden, to).

// Fills the batch's places, and the counts in its fixed messages.
struct PlanCall {
  Batch batch;
  Lines out;

  MEGAMOE_INLINE int num_jobs() const { return batch.format.max_chunks() * batch.format.shape.num_ranks; }

  template <class Team>
  MEGAMOE_INLINE void run(const Team& team, int job) const {
    const MessageFormat& format = batch.format;
    const int chunk = job / format.shape.num_ranks, peer = job % format.shape.num_ranks;
    const int first = chunk * format.chunk_tokens;
    const int size = clamped(batch.routing.num_tokens - first, 0, format.chunk_tokens);
    const int share = ceil_div(size, Team::kSize), begin = team.lane() * share, end = lesser(begin + share, size);
    auto add = [&](SendCounts& sum, int token) {
      const SendCounts own = batch.send_counts(peer, token);
      sum = {sum.lines + own.lines, sum.results + own.results};
    };

    SendCounts sum = {};
    for (int i = begin; i < end; ++i) add(sum, first + i);
    sum = {int(team.sum_before(sum.lines, INT32_MAX)), int(team.sum_before(sum.results, INT32_MAX))};
    for (int i = begin; i < end; ++i) {
      batch.place(peer, first + i) = sum;
      add(sum, first + i);
    }
    if (team.lane() == Team::kSize - 1) format.chunk_counts(out, peer)[chunk] = sum;
  }
};

struct WriteLinesCall {
  Payload payload;
  Lines out;
  bool in_graph;

  MEGAMOE_INLINE int jobs_per_peer() const {
    return payload.is_fixed ? payload.batch.format.decode_tokens : payload.num_tokens;
  }
  MEGAMOE_INLINE int num_jobs() const { return jobs_per_peer() * payload.batch.format.shape.num_ranks; }

  template <class Team, class Rows>
  MEGAMOE_INLINE void run(const Team& team, Rows rows, int job) const {
    const Batch& batch = payload.batch;
    const MessageFormat& format = batch.format;
    const int peer = job % format.shape.num_ranks, index = job / format.shape.num_ranks;
    const int token = payload.first_token + index, topk = format.shape.topk;
    if (payload.is_fixed && index == 0 && team.lane() == 0)
      *format.header(out, peer) = {batch.routing.num_tokens, in_graph, batch.identity()};

    const bool is_needed = index < payload.num_tokens && batch.slots_on(peer, token, topk) > 0;
    if (!is_needed && !payload.is_fixed) return;
    const SendCounts place = payload.is_fixed ? SendCounts{} : batch.place(peer, token);
    const int line = payload.is_fixed ? format.fixed_line(peer, token) : payload.lines.at(peer, place.lines);
    if (line < 0) return;
    for (int choice = team.lane(); choice < topk; choice += Team::kSize)
      out.choices(line)[choice] =
          is_needed ? Choice{batch.expert_on(peer, token, choice), batch.routing.weights[token * topk + choice]}
                    : Choice{-1, 0};
    if (!is_needed) return;
    float scale = 1;
    if (batch.quantizes) {
      scale = rows.stage(batch.x, token, out.codes(line));
    } else {
      rows.copy(static_cast<const Bf16*>(batch.x.values) + size_t(token) * out.hidden, out.hidden,
                reinterpret_cast<Bf16*>(out.codes(line)));
    }
    if (team.lane() == 0) *out.line_header(line) = {scale, Home::of(batch.rank, place.results)};
  }
};

// Makes the lines that arrived the inputs of `local`, a buffer of one rank whose x_sf holds floats.
struct ReadLinesCall {
  MessageFormat format;
  Lines in;
  int num_tokens;
  bool is_fixed, is_quantized;
  Rank local;

  MEGAMOE_INLINE int num_jobs() const { return num_tokens; }

  template <class Team, class Rows>
  MEGAMOE_INLINE void run(const Team& team, Rows rows, int token) const {
    const BufferLayout& layout = local.layout;
    const int line = is_fixed ? format.fixed_line(token / format.decode_tokens, token % format.decode_tokens) : token;
    for (int choice = team.lane(); choice < in.topk; choice += Team::kSize) {
      const auto [expert, weight] = in.choices(line)[choice];
      local.own(layout.topk_idx)[token * in.topk + choice] = expert;
      local.own(layout.topk_weights)[token * in.topk + choice] = weight;
    }
    if (in.num_used(line, in.topk) == 0) return;
    if (!is_quantized)
      return rows.copy(reinterpret_cast<const Bf16*>(in.codes(line)), in.hidden,
                       reinterpret_cast<Bf16*>(local.own(layout.x)) + size_t(token) * in.hidden);

    const int largest = unpermute(team, in.codes(line), local.own(layout.x) + size_t(token) * in.hidden);
    const float scale = scale_to_stage_again(in.line_header(line)->scale, largest);
    for (int block = team.lane(), blocks = k_blocks_in(in.hidden); block < blocks; block += Team::kSize)
      local.own(layout.x_sf)[size_t(token) * blocks + block] = bits_as<uint32_t>(scale);
  }

 private:
  // Returns the code of the largest magnitude, NaN apart.
  template <class Team>
  MEGAMOE_INLINE int unpermute(const Team& team, const Fp8* __restrict__ from, Fp8* __restrict__ to) const {
    struct alignas(4) Quad {
      Fp8 codes[4];
    };
    struct alignas(kChunkBytes) Chunk {
      Quad quads[4];
    };
    int largest = 0;
    MEGAMOE_UNROLLED
    for (int k = team.lane() * kChunkBytes; k < in.hidden; k += Team::kSize * kChunkBytes) {
      Chunk chunk;
      for (int i = 0; i < 4; ++i) {
        const Fp8* quad = from + k / kBlockK * kBlockK + Fp8Tokens::position(k % kBlockK + 4 * i);
        chunk.quads[i] = *reinterpret_cast<const Quad*>(quad);
        for (Fp8 code : chunk.quads[i].codes) largest = greater(largest, ((code + 1) & 0x7F) - 1);
      }
      *reinterpret_cast<Chunk*>(to + k) = chunk;
    }
    return team.max(largest);
  }
};

// Packs the results that `local` holds for a chunk's lines.
struct ReplyCall {
  Lines in;
  int num_lines, num_ranks;
  Splits replies;
  Rank local;
  Bf16* out;

  MEGAMOE_INLINE int num_jobs() const { return num_lines * in.topk; }

  template <class Team, class Rows>
  MEGAMOE_INLINE void run(const Team&, Rows rows, int slot) const {
    const int line = slot / in.topk, choice = slot % in.topk;
    if (in.choices(line)[choice].expert < 0) return;
    const Home reply = in.line_header(line)->reply;
    const int row = reply.rank() < num_ranks ? replies.at(reply.rank(), reply.slot() + in.num_used(line, choice)) : -1;
    if (row >= 0) rows.copy(local.result_row(Home::of(0, slot)), in.hidden, out + size_t(row) * in.hidden);
  }
};

// Adds up the replies to a payload as a combine does. `y` and `shared` are the whole batch's.
struct SumRepliesCall {
  Payload payload;
  const Bf16* replies;
  SharedRows shared;
  Bf16* y;
  Rank local;      // A call that failed there leaves NaN.
  Lines received;  // the fixed messages; null for a chunk, as the host has compared their identities

  // It is left until now so that a rank's host cannot hear of it between the exchanges, and leave its peers waiting.
  template <class Memory, class Team>
  MEGAMOE_INLINE bool is_healthy(const Team& team) const {
    const MessageFormat& format = payload.batch.format;
    const Watchdog<Memory> watchdog(local);
    if (received.first)
      watchdog.require_agreement(team, format.shape.num_ranks,
                                 [&](int peer) { return format.header(received, peer)->identity; });
    return team.all(!watchdog.has_failed());
  }
};

// For the thread that watches a stream's exchanges. The word is in host memory.
struct CountCall {
  volatile uint32_t* count;

  MEGAMOE_INLINE void run() const { *count = *count + 1; }
};

// Makes the values NaN if the flag, which may be in host memory, is set.
struct FillNanCall {
  const volatile uint32_t* flag;
  Bf16* values;
  size_t num_values;
};

}  // namespace megamoe
