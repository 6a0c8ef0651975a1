// Three ranks on threads make fused and unfused calls back to back, with nothing between them but the protocol.
//
//   stress CALLS SEED [FAULT WORD]
//   stress CALLS SEED RANKS_PER_NODE    with relays between nodes. A node of several ranks makes it six in all.
#include <cstdio>
#include <deque>
#include <optional>
#include <random>

#include "cpu/backend.h"
#include "cpu/relay.h"
#include "cpu/threads.h"
#include "faults.h"
#include "formats/table.h"

using namespace megamoe;

namespace {

constexpr int kRanks = 3, kWorkers = 3, kExperts = 6, kTopk = 2, kWidth = 128, kCapacity = 96;
constexpr uint64_t kTimeoutNs = 60'000'000'000;
constexpr Activation kActivation{10, false};

// The pool has kCapacity tokens for each.
enum Routings { kUniform, kFirstRankOnly, kAllUnused, kRoutings };

const cpu::CpuBackend backend;

// One rank's way to the others.
struct Member : Rank {
  std::optional<relay::Call> relay = {};

  template <class Run>
  void call(CallKind kind, const Routing& routing, int token_bytes, bool has_shared, Run run) const {
    if (!relay) return faults::announce(*this, kind), run();
    relay::Call beside = *relay;
    beside.routing = routing, beside.token_bytes = token_bytes, beside.has_shared = has_shared;
    beside.in_phases = routing.num_tokens % 3 == 0;  // so that the ranks of a call differ
    cpu::run_threads(2, [&](int thread) { thread == 0 ? run() : cpu::run_relay(beside); });
  }
};

struct Experts {
  std::vector<uint8_t> blocks;
  std::vector<float> scales;
  std::vector<Bf16> plain;
  int num_rows;

  Experts(int rows, std::mt19937& chance)
      : blocks(kExperts * rows / kBlockRows * Mxfp4::kBlockBytes), scales(kExperts * rows, 1.0f / 64), num_rows(rows) {
    for (uint8_t& byte : blocks) byte = chance() & 0xBB;  // No exponent offset exceeds 11.
    for (int i = 0; i < kExperts * rows * kWidth; ++i) plain.push_back(to_bf16(chance() % 64 / 256.0f - 0.125f));
  }

  PackedWeights of(const Rank& rank, bool in_bf16 = false) {
    return from(rank.index * rank.shape.local_experts, in_bf16);
  }

  PackedWeights from(int first, bool in_bf16) {
    if (in_bf16)
      return {reinterpret_cast<uint8_t*>(&plain[first * num_rows * kWidth]),
              nullptr,
              num_rows,
              kWidth,
              num_rows > kWidth,
              PlainBf16::kId};
    PackedWeights all{blocks.data(), scales.data(), num_rows, kWidth, num_rows > kWidth};
    return {all.block<Mxfp4>(first, 0, 0), all.row_scale(first, 0), num_rows, kWidth, all.gated};
  }
};

struct Cluster {
  struct alignas(256) Page {
    std::byte bytes[256];
  };
  std::deque<std::vector<Page>> memory;
  std::deque<Status> statuses;
  std::vector<Member> ranks;

  Cluster(int num_ranks, int capacity, int ranks_per_node = 0) {
    const Shape shape{num_ranks, kExperts, kExperts / num_ranks, capacity, kTopk, kWidth, kWidth, kWidth, sizeof(Bf16)};
    const BufferLayout layout = make_layout(shape, kMaxTileRows);
    for (int index = 0; index < num_ranks; ++index)
      ranks.push_back({{.shape = shape,
                        .layout = layout,
                        .index = index,
                        .num_workers = kWorkers,
                        .has_relay = ranks_per_node > 0,
                        .timeout_ns = kTimeoutNs,
                        .status = &statuses.emplace_back(),
                        .pulled = layout.outbox,
                        .pushed = layout.results,
                        .scratch = zeros(layout.scratch_bytes),
                        .symmetric = {}}});
    const auto nodes = relay::Layout::of(shape, layout, ranks_per_node ? ranks_per_node : num_ranks);
    std::vector<std::byte*> addresses;
    for (int peer = 0; peer < num_ranks; ++peer) addresses.push_back(zeros(nodes.num_bytes));
    for (Member& rank : ranks) {
      for (int peer = 0; peer < num_ranks; ++peer)
        rank.symmetric[peer] = nodes.address_for(rank.index, peer, addresses.data());
      if (nodes.num_nodes > 1) rank.relay = {.rank = rank, .layout = nodes, .num_teams = 3, .most_put_bytes = 96};
      for (int hop = 1; hop < nodes.num_nodes; ++hop)
        rank.relay->partners[hop] = uintptr_t(addresses[nodes.partner(rank.index, hop)]);
    }
  }

  std::byte* zeros(size_t size) { return memory.emplace_back(size / sizeof(Page)).data()->bytes; }
};

struct Staged {
  std::vector<Fp8> codes;
  std::vector<float> scales;

  explicit Staged(int rows) : codes(rows * kWidth), scales(rows) {}
  StagedRows view() { return {codes.data(), scales.data(), int(scales.size())}; }
};

// Any run of a pool's tokens must give the bits that they give on one rank.
class Pool {
 public:
  explicit Pool(std::mt19937 chance) : up_(2 * kWidth, chance), down_(kWidth, chance) {
    std::normal_distribution<float> noise;
    for (int token = 0; token < kRoutings * kCapacity; ++token) {
      for (int h = 0; h < kWidth; ++h) x_.push_back(to_bf16(noise(chance)));
      for (int choice = 0; choice < kTopk; ++choice) {
        const int by_routing[] = {int(chance() % (kExperts + 1)), int(chance() % (kExperts / kRanks)), -1};
        ids_.push_back(by_routing[token / kCapacity]);
        weights_.push_back(0.5f);
      }
    }
    for (const bool in_bf16 : {false, true})
      for (const bool with_shared : {false, true})
        expected[in_bf16][with_shared] =
            fused(Cluster(1, kRoutings * kCapacity).ranks[0], 0, kRoutings * kCapacity, in_bf16, with_shared);
  }

  std::vector<Bf16> expected[2][2];  // [tokens are BF16][there is a shared expert]

  std::vector<Bf16> fused(const Member& rank, int first, int count, bool in_bf16, bool with_shared) {
    std::vector<Bf16> y(count * kWidth);
    std::vector<int> statistics(rank.shape.local_experts);
    const Inputs in = inputs(rank, first, count, !in_bf16);
    const FusedCall call{.inputs = in,
                         .estimate = TileEstimate::of(rank.shape, in.jobs),
                         .up = up_.of(rank, in_bf16),
                         .down = down_.of(rank, in_bf16),
                         .activation = kActivation,
                         .y = y.data(),
                         .statistics = statistics.data(),
                         .timeline = {},
                         .shared_up = with_shared ? up_.from(1, in_bf16) : PackedWeights{},
                         .shared_down = with_shared ? down_.from(1, in_bf16) : PackedWeights{}};
    rank.call(CallKind::kFused, in.routing, kWidth << in_bf16, with_shared, [&] { backend.fused(rank, call); });
    return y;
  }

  std::vector<Bf16> unfused(const Member& rank, int first, int count) {
    const int rows = rank.shape.max_rows();
    Staged tokens(rows), activations(rows);
    std::vector<float> weights(rows);
    std::vector<Home> homes(rows);
    std::vector<int> counts(rank.shape.local_experts);
    std::vector<Bf16> gate_up(rows * 2 * kWidth), results(rows * kWidth), y(count * kWidth);
    const Inputs in = inputs(rank, first, count, true);
    const Grouping grouping{counts.data(), int(counts.size()), rows};
    // Only a second dispatch would overwrite a mirror's tokens while the first still reads them.
    for (int again = 0; again <= rank.relay.has_value(); ++again)
      rank.call(CallKind::kDispatch, in.routing, kWidth, false, [&] {
        backend.dispatch(rank,
                         {Fp8Tokens::kId, in, {tokens.view(), weights.data(), homes.data()}, counts.data(), nullptr});
      });
    backend.gemm({tokens.view(), up_.of(rank), grouping, gate_up.data(), 1});
    backend.swiglu({Fp8Tokens::kId, gate_up.data(), weights.data(), kWidth, grouping, kActivation, activations.view()});
    backend.gemm({activations.view(), down_.of(rank), grouping, results.data(), 1});
    rank.call(CallKind::kCombine, {}, kWidth, false,
              [&] { backend.combine(rank, {results.data(), homes.data(), grouping, in.routing, y.data()}); });
    return y;
  }

 private:
  Inputs inputs(const Rank& rank, int first, int count, bool quantizes) const {
    return Inputs::of(rank, {x_.data() + first * kWidth, nullptr, TokenFormat::kBf16, kWidth},
                      {ids_.data() + first * kTopk, false, weights_.data() + first * kTopk, count}, quantizes);
  }

  Experts up_, down_;
  std::vector<Bf16> x_;
  std::vector<int> ids_;
  std::vector<float> weights_;
};

void run_rank(Pool& pool, const Member& rank, int num_calls, unsigned seed) {
  std::mt19937 shared(seed), own(seed + 1 + rank.index);
  for (int call = 0; call < num_calls; ++call) {
    // Every eighth call goes round the first rank's ring.
    const bool is_large = call % 8 == 2, is_fused = is_large || shared() % 4 != 0;
    const int routing = is_large ? kFirstRankOnly : shared() % 2 ? kUniform : shared() % kRoutings;
    const int count = is_large ? kCapacity : own() % 4 * (own() % 4);
    const int first = routing * kCapacity + own() % (kCapacity - count + 1);
    // BF16 tokens skip the restaging, and so have other waits. The two types take turns in the same memory.
    const bool in_bf16 = is_fused && shared() % 2, with_shared = is_fused && own() % 3 == 0;
    const auto y = is_fused ? pool.fused(rank, first, count, in_bf16, with_shared) : pool.unfused(rank, first, count);
    if (rank.status->cause != 0 ||
        !std::equal(y.begin(), y.end(), pool.expected[in_bf16][with_shared].begin() + first * kWidth)) {
      std::fprintf(stderr, "%s: rank %d, call %d\n", rank.status->cause ? "Failed" : "Wrong result", rank.index, call);
      std::_Exit(1);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 3 || count > 5) return 2;
  const int num_calls = std::stoi(arguments[1]), seed = std::stoi(arguments[2]);
  Pool pool{std::mt19937(seed)};
  const int ranks_per_node = count == 4 ? std::stoi(arguments[3]) : 0,
            num_ranks = ranks_per_node > 1 ? kExperts : kRanks;
  Cluster cluster(num_ranks, kCapacity, ranks_per_node);
  for (const Rank& rank : cluster.ranks) {
    rank.own(rank.layout.control)->calls_ended.value = Stamp{UINT32_MAX}.number() - 5;  // It soon wraps.
    faults::watch(rank);
  }
  faults::inject(count == 5 ? arguments[3] : "", count == 5 ? arguments[4] : "", seed);
  cpu::run_threads(num_ranks, [&](int index) { run_rank(pool, cluster.ranks[index], num_calls, seed); });
  std::printf("%d calls on %d ranks\n", num_calls, num_ranks);
}
