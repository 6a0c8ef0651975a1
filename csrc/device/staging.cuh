// Rewrites a row from a scale each 32 to one scale, in the GEMM's order of K.
#pragma once

#include "core/calls.h"
#include "device/quantize.cuh"

namespace megamoe {

// A source is a row. from(piece) moves it to a lane's piece, and load(n) reads the same piece n K
// blocks further on. Decoding is separate, so that many loads can be in flight.
struct Bf16Source {
  using Raw = Bf16Piece;
  const Bf16* values;

  MEGAMOE_DEVICE static Bf16Source of(const TokenRows& rows, int index) {
    return {static_cast<const Bf16*>(rows.values) + size_t(index) * rows.k};
  }
  MEGAMOE_DEVICE Bf16Source from(uint32_t piece) const { return {values + piece * kPieceValues}; }
  MEGAMOE_DEVICE Raw load(int k_blocks) const { return Bf16Piece::load(values + k_blocks * kBlockK); }
  MEGAMOE_DEVICE Piece decode(const Raw& raw) const { return quantize(raw); }
};

template <TokenFormat kFormat>
struct Fp8Source {
  static constexpr bool kFloatScales = kFormat == TokenFormat::kFp8Fp32;
  static constexpr uint32_t kPiecesPerScale = (kFloatScales ? kBlockK : kGroupK) / kPieceValues;
  using Scale = std::conditional_t<kFloatScales, uint32_t, uint8_t>;
  struct Raw {
    uint4 codes;
    uint32_t scale;
  };
  const uint4* codes;
  const Scale* scales;

  MEGAMOE_DEVICE static Fp8Source of(const TokenRows& rows, int index) {
    const size_t piece = size_t(index) * (uint32_t(rows.k) / kPieceValues);
    return {static_cast<const uint4*>(rows.values) + piece, reinterpret_cast<const Scale*>(rows.scale_words(index))};
  }
  MEGAMOE_DEVICE Fp8Source from(uint32_t piece) const { return {codes + piece, scales + piece / kPiecesPerScale}; }
  MEGAMOE_DEVICE Raw load(int k_blocks) const {
    return {codes[k_blocks * kChunksPerBlock], scales[k_blocks * kChunksPerBlock / kPiecesPerScale]};
  }
  MEGAMOE_DEVICE Piece decode(const Raw& raw) const {
    return {{raw.codes.x, raw.codes.y, raw.codes.z, raw.codes.w},
            kFloatScales ? __uint_as_float(raw.scale) : exponent_to_scale(raw.scale)};
  }
};

// Rows of any format, chosen at run time, in a third of the code of a source for each.
struct AnyRows {
  using Raw = Bf16Piece;  // or the codes, and then the scale
  const TokenRows& rows;

  MEGAMOE_DEVICE Raw load(int row, uint32_t piece) const {
    const size_t at = size_t(row) * (uint32_t(rows.k) / kPieceValues) + piece;
    const auto* chunks = static_cast<const uint4*>(rows.values);
    if (rows.format == TokenFormat::kBf16) return {{chunks[2 * at], chunks[2 * at + 1]}};
    const uint32_t* words = rows.scale_words(row);
    const uint32_t scale = rows.format == TokenFormat::kFp8Fp32
                               ? words[piece / (kBlockK / kPieceValues)]
                               : reinterpret_cast<const uint8_t*>(words)[piece / (kGroupK / kPieceValues)];
    return {{chunks[at], {scale}}};
  }
  MEGAMOE_DEVICE Piece decode(const Raw& raw) const {
    if (rows.format == TokenFormat::kBf16) return quantize(raw);
    if (rows.format == TokenFormat::kFp8Fp32)
      return Fp8Source<TokenFormat::kFp8Fp32>().decode({raw.halves[0], raw.halves[1].x});
    return Fp8Source<TokenFormat::kFp8Ue8m0>().decode({raw.halves[0], raw.halves[1].x});
  }
};

template <class Function>
struct GatedSource {
  struct Raw {
    Bf16Piece gate, up;
    float routing_weight;  // Zero in the padding, where an infinite one would make NaN.
  };
  Bf16Source gate, up;
  float routing_weight;
  Function function;

  MEGAMOE_DEVICE GatedSource from(uint32_t piece) const {
    return {gate.from(piece), up.from(piece), routing_weight, function};
  }
  MEGAMOE_DEVICE Raw load(int k_blocks) const { return {gate.load(k_blocks), up.load(k_blocks), routing_weight}; }
  MEGAMOE_DEVICE Piece decode(const Raw& raw) const {
    return quantize(activate(function, raw.gate, raw.up, raw.routing_weight));
  }
};

// The lines in which a row of k values has this piece. The second half of the last one may be padding.
MEGAMOE_DEVICE int lines_with_piece(int k, int piece) { return k_blocks_in(k - piece * kPieceValues); }

// Splits a warp between 1, 2 or 4 rows. Eight lanes take a line of 128 bytes, a chunk each.
template <int kRows>
struct RowLanes {
  static constexpr int rows = kRows;
  static constexpr int lines = kWarpThreads / kChunksPerBlock / kRows;  // of one row, at once

  MEGAMOE_DEVICE static int chunk() { return ptx::read_thread_index() % kChunksPerBlock; }
  MEGAMOE_DEVICE static int line() { return ptx::read_thread_index() / kChunksPerBlock % lines; }
  MEGAMOE_DEVICE static int row() { return ptx::read_thread_index() / kChunksPerBlock / lines % kRows; }
  MEGAMOE_DEVICE static bool leads_row() { return line() == 0 && chunk() == 0; }
  MEGAMOE_DEVICE static float largest(float magnitude) {
#pragma unroll
    for (int distance = 1; distance < lines * kChunksPerBlock; distance *= 2)
      magnitude = fmaxf(magnitude, __shfl_xor_sync(kWholeWarp, magnitude, distance));
    return magnitude;
  }
};

using WholeWarp = RowLanes<1>;

// A split chosen at run time, for copies. Past four lines, neighbouring warps share a row.
struct AnyRowLanes {
  int lines;  // a power of two
  int log_lines;

  MEGAMOE_DEVICE static int chunk() { return WholeWarp::chunk(); }
  MEGAMOE_DEVICE int line() const { return ptx::read_thread_index() / kChunksPerBlock & (lines - 1); }
  MEGAMOE_DEVICE int row() const { return WholeWarp::line() >> log_lines; }
  MEGAMOE_DEVICE int rows() const { return greater(WholeWarp::lines >> log_lines, 1); }  // of a warp
  MEGAMOE_DEVICE int rows_before(int warp) const { return warp * WholeWarp::lines >> log_lines; }
  MEGAMOE_DEVICE bool leads_row() const { return line() == 0 && chunk() == 0; }
};

// Calls run(lanes) with the split for jobs of `job_rows`. Jobs of eight rows take two turns.
template <class Run>
MEGAMOE_DEVICE void with_row_lanes(int job_rows, Run run) {
  if (job_rows == 1) return run(RowLanes<1>());
  if (job_rows == 2) return run(RowLanes<2>());
  run(RowLanes<4>());
}

MEGAMOE_DEVICE float largest_magnitude(const Piece& piece) {
  __half2 largest = {};
#pragma unroll
  for (uint32_t quad : piece.codes) {
    __half2 first, second;
    ptx::from_fp8_quad(quad, first, second);
    largest = __hmax2(largest, __hmax2(__habs2(first), __habs2(second)));
  }
  return __half2float(__hmax(largest.x, largest.y)) * fabsf(piece.scale);
}

MEGAMOE_DEVICE void rescale(Piece& piece, Fp8Scale row_scale) {
  const float factor = restaging_factor(piece.scale, row_scale);
#pragma unroll
  for (uint32_t& quad : piece.codes) {
    __half2 first, second;
    ptx::from_fp8_quad(quad, first, second);
    quad = ptx::to_fp8_quad(__low2float(first) * factor, __high2float(first) * factor, __low2float(second) * factor,
                            __high2float(second) * factor);
  }
}

// Applies Fp8Tokens::position() across the eight lanes that hold a K block. Lane 2g + h has words 4h to 4h + 3
// of group g; it ends with word 4h + g of each group, which is chunk 4h + g.
MEGAMOE_DEVICE uint4 permute_k(Piece piece) {
  static_assert(Fp8Tokens::position(kGroupK) == 4 && Fp8Tokens::position(4) == kChunkBytes);
  uint32_t (&words)[4] = piece.codes;
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & 2 * bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t swapped = __shfl_xor_sync(kWholeWarp, upper ? words[i] : words[i | bit], 2 * bit);
      words[i] = upper ? swapped : words[i];
      words[i | bit] = upper ? words[i | bit] : swapped;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

MEGAMOE_DEVICE int permuted_chunk(int piece) { return piece % 2 * 4 + piece / 2; }

// Where a row's lines of 128 bytes go.
struct RowTarget {
  uint8_t* first_line;
  size_t pitch;
  int swizzle;  // the row's number, if it is swizzled

  MEGAMOE_DEVICE static RowTarget staged(const StagedRows& rows, int row) {
    return {rows.line(0, row), size_t(rows.line(1, 0) - rows.line(0, 0)), row};
  }
  MEGAMOE_DEVICE static RowTarget contiguous(void* row) { return {static_cast<uint8_t*>(row), kLineBytes, 0}; }

  // One lane's place in every `lines`-th line.
  struct Cursor {
    uint8_t* at;
    size_t stride;

    MEGAMOE_DEVICE void put(uint4 bytes, bool wanted) {
      if (wanted) __stcg(reinterpret_cast<uint4*>(at), bytes);
      at += stride;
    }
  };

  MEGAMOE_DEVICE Cursor cursor(int line, int chunk, int lines) const {
    return {first_line + uint32_t(line) * pitch + swizzled_chunk(swizzle, chunk), uint32_t(lines) * pitch};
  }
};

// Writes the row to `target` and returns its scale. All of `lanes` must call this; if not `active`, they touch no
// memory. A row of up to kBatch pieces a lane is read once, and a longer one twice.
template <int kBatch, class Source, class Lanes>
MEGAMOE_DEVICE float stage_row(const Source& source, int k, Lanes lanes, const RowTarget& target, bool active = true) {
  const int k_blocks = k_blocks_in(k), span = kBatch * lanes.lines;
  const int lines_in_use = active ? k_blocks : 0;
  float largest = 0;
  Piece held[kBatch];
  auto fetch = [&](int first, bool measures) {
    typename Source::Raw raw[kBatch] = {};
    const int k_block = first + lanes.line();
    const int lines_to_load = active ? lines_with_piece(k, lanes.chunk()) : 0;
    const auto from = source.from(k_block * kChunksPerBlock + lanes.chunk());
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (k_block + i * lanes.lines < lines_to_load) raw[i] = from.load(i * lanes.lines);
      held[i] = {};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // A small batch is cheaper to finish than to leave, which would cost the restager registers.
      if (kBatch > 4 && first + i * lanes.lines >= k_blocks) break;
      held[i] = source.decode(raw[i]);
      if (measures) largest = fmaxf(largest, largest_magnitude(held[i]));
    }
  };

  int first = -span;
  do {
    fetch(first += span, true);
  } while (first + span < k_blocks);
  const auto scale = Fp8Scale::covering(lanes.largest(largest));

  while (true) {
    auto to = target.cursor(first + lanes.line(), permuted_chunk(lanes.chunk()), lanes.lines);
    const int lines_left = lines_in_use - first - lanes.line();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * lanes.lines >= k_blocks) break;
      rescale(held[i], scale);
      to.put(permute_k(held[i]), i * lanes.lines < lines_left);
    }
    if (first == 0) return scale.value();
    fetch(first -= span, false);
  }
}

// Stages row `index` of `rows`, whatever their format.
template <int kBatch, class Lanes>
MEGAMOE_DEVICE float stage_token(const TokenRows& rows, int index, Lanes lanes, const RowTarget& target) {
  if (rows.format == TokenFormat::kBf16) return stage_row<kBatch>(Bf16Source::of(rows, index), rows.k, lanes, target);
  if (rows.format == TokenFormat::kFp8Ue8m0)
    return stage_row<kBatch>(Fp8Source<TokenFormat::kFp8Ue8m0>::of(rows, index), rows.k, lanes, target);
  return stage_row<kBatch>(Fp8Source<TokenFormat::kFp8Fp32>::of(rows, index), rows.k, lanes, target);
}

}  // namespace megamoe
