// The Python module. It takes addresses, not tensors, so that it is tied to no version of PyTorch;
// the Python package checks every tensor first.
#include <array>
#include <optional>

#include "bindings/common.h"
#include "cpu/backend.h"
#ifdef MEGAMOE_WITH_CUDA
#include "kernels/backend.h"
#endif

namespace megamoe {
namespace {

void bind_constants(py::module_& m) {
  m.attr("MAX_RANKS") = kMaxRanks;
  m.attr("MAX_EXPERTS") = kMaxExperts;
  m.attr("MAX_TOPK") = kMaxTopk;
  m.attr("MAX_FEATURES") = kMaxFeatures;
  m.attr("MAX_SLOTS") = kMaxSlots;
  m.attr("MAX_ROWS") = kMaxRows;
  m.attr("MAX_TILE_ROWS") = kMaxTileRows;
  m.attr("GROUP_K") = kGroupK;
  m.attr("BLOCK_K") = kBlockK;
  m.attr("FEATURE_STEP") = kFeatureStep;
  m.attr("BLOCK_ROWS") = kBlockRows;
  m.attr("BLOCK_BYTES") = block_bytes(Encoding::kMxfp4);
  m.attr("FP8_BLOCK_BYTES") = block_bytes(Encoding::kBlockFp8);
  m.attr("ROW_ALIGNMENT") = kRowAlignment;
  m.attr("MAX_EXPONENT_OFFSET") = kMaxExponentOffset;
  m.attr("WEIGHT_FORMAT_VERSION") = kWeightFormatVersion;
  m.attr("STATUS_BYTES") = sizeof(Status);
  m.attr("CALL_NUMBERS") = Stamp{UINT32_MAX}.number() + 1;
  m.attr("TRACK_NAMES") = std::to_array(kTrackNames);
  m.attr("ACTIVITY_NAMES") = std::to_array(kActivityNames);

  m.def(
      "staged_position",
      [](int row, int k) {
        const int position = permuted_k(k);
        return swizzled_chunk(row, position / kChunkBytes) + position % kChunkBytes;
      },
      "row"_a, "k"_a);
}

void bind_buffer(py::module_& m) {
  py::class_<Shape>(m, "Shape")
      .def(py::init([](int ranks, int experts, int max_tokens, int topk, int hidden, int intermediate,
                       int widest_intermediate) {
             return Shape{ranks, experts, experts / ranks, max_tokens, topk, hidden, intermediate, widest_intermediate};
           }),
           "num_ranks"_a, "num_experts"_a, "max_tokens"_a, "topk"_a, "hidden"_a, "intermediate"_a,
           "widest_intermediate"_a)
      .def("max_rows", &Shape::max_rows)
      .def("default_ring_rows", &default_ring_rows);

  py::class_<BufferLayout>(m, "Layout")
      .def(py::init(&make_layout), "shape"_a, "ring_rows"_a)
      .def_readonly("symmetric_bytes", &BufferLayout::symmetric_bytes)
      .def_readonly("scratch_bytes", &BufferLayout::scratch_bytes)
      .def_property_readonly("ready_flags", [](const BufferLayout& l) { return l.ready_flags.offset; })
      .def_property_readonly("nonces", [](const BufferLayout& l) { return l.nonces.offset; })
      .def_property_readonly("symmetric_data", [](const BufferLayout& l) { return l.outbox_scales.offset; })
      .def_property_readonly("scratch_data", [](const BufferLayout& l) { return l.token_scales.offset; })
      .def_property_readonly("calls_ended",
                             [](const BufferLayout& l) { return l.control.offset + offsetof(Control, calls_ended); })
      .def_property_readonly("failed",
                             [](const BufferLayout& l) { return l.control.offset + offsetof(Control, failed); })
      .def_property_readonly(
          "worker_tickets",
          [](const BufferLayout& l) { return l.control.offset + offsetof(Control, tickets[int(Queue::kWorkers)]); })
      .def_property_readonly("outbox", [](const BufferLayout& l) { return l.outbox.offset; })
      .def_property_readonly("results", [](const BufferLayout& l) { return l.results.offset; })
      .def_property_readonly("x", [](const BufferLayout& l) { return l.x.offset; })
      .def_property_readonly("x_sf", [](const BufferLayout& l) { return l.x_sf.offset; })
      .def_property_readonly("topk_idx", [](const BufferLayout& l) { return l.topk_idx.offset; })
      .def_property_readonly("topk_weights", [](const BufferLayout& l) { return l.topk_weights.offset; });

  py::class_<Rank> ranks(m, "Rank");
  ranks
      .def(py::init([](const Shape& shape, const BufferLayout& layout, int index, int num_workers, uint64_t timeout_ns,
                       Address status, Address scratch, const std::vector<Address>& symmetric, py::handle /*owner*/) {
             Rank rank{shape,
                       layout,
                       index,
                       num_workers,
                       timeout_ns,
                       at<Status>(status),
                       layout.outbox,
                       at<std::byte>(scratch),
                       {}};
             for (int peer = 0; peer < shape.num_ranks; ++peer)
               rank.symmetric[peer] = at<std::byte>(symmetric.at(peer));
             return rank;
           }),
           "shape"_a, "layout"_a, "index"_a, "num_workers"_a, "timeout_ns"_a, "status"_a, "scratch"_a, "symmetric"_a,
           "owner"_a, py::keep_alive<1, 10>())  // The owner of the memory lives as long as the rank.
      .def(
          "pull_from",
          [](Rank& rank, Address outbox) { rank.pulled.offset = outbox - Address(rank.symmetric[rank.index]); },
          "outbox"_a)
      .def_readwrite("num_workers", &Rank::num_workers)
      .def_property_readonly("placement_digest", [](const Rank& rank) {
        return Address(&rank.own(rank.layout.control)->placement_digest.value);
      });
  bind_failures(m, ranks);
}

void bind_operands(py::module_& m) {
  py::enum_<TokenFormat>(m, "TokenFormat")
      .value("BF16", TokenFormat::kBf16)
      .value("FP8_UE8M0", TokenFormat::kFp8Ue8m0)
      .value("FP8_FP32", TokenFormat::kFp8Fp32);

  py::class_<TokenRows>(m, "TokenRows")
      .def(py::init([](Address values, Address scales, TokenFormat format, int k) {
             return TokenRows{at(values), at(scales), format, k};
           }),
           "values"_a, "scales"_a, "format"_a, "k"_a);
  py::class_<Routing>(m, "Routing")
      .def(py::init([](Address ids, bool ids_are_64_bit, Address weights, int num_tokens) {
             return Routing{at(ids), ids_are_64_bit, at<float>(weights), num_tokens};
           }),
           "ids"_a, "ids_are_64_bit"_a, "weights"_a, "num_tokens"_a);
  py::class_<PackedWeights>(m, "PackedWeights")
      .def(py::init([](Address blocks, Address row_scales, int num_rows, int k, bool gated, bool is_block_fp8,
                       Address bias, bool bias_is_bf16) {
             return PackedWeights{at<uint8_t>(blocks),
                                  at<float>(row_scales),
                                  num_rows,
                                  k,
                                  gated,
                                  is_block_fp8 ? Encoding::kBlockFp8 : Encoding::kMxfp4,
                                  {at(bias), bias_is_bf16}};
           }),
           "blocks"_a, "row_scales"_a, "num_rows"_a, "k"_a, "gated"_a, "is_block_fp8"_a, "bias"_a, "bias_is_bf16"_a);
  py::class_<StagedRows>(m, "StagedRows")
      .def(py::init([](Address codes, Address scales, int capacity) {
             return StagedRows{at<Fp8>(codes), at<float>(scales), capacity};
           }),
           "codes"_a, "scales"_a, "capacity"_a);
  py::class_<Grouping>(m, "Grouping")
      .def(py::init([](Address rows_per_expert, int num_experts, int max_rows) {
             return Grouping{at<int>(rows_per_expert), num_experts, max_rows};
           }),
           "rows_per_expert"_a, "num_experts"_a, "max_rows"_a);
  py::class_<Timeline>(m, "Timeline")
      .def(py::init([](Address marks, int marks_per_track) { return Timeline{at<Mark>(marks), marks_per_track}; }),
           "marks"_a, "marks_per_track"_a);
  py::enum_<ActivationKind>(m, "ActivationKind")
      .value("SWIGLU", ActivationKind::kSwiglu)
      .value("SWIGLUSTEP", ActivationKind::kSwigluStep)
      .value("SITU", ActivationKind::kSitu);
  py::class_<Activation>(m, "Activation")
      .def(py::init<float, bool, ActivationKind, float, float>(), "clamp"_a, "fast_math"_a, "kind"_a, "alpha"_a,
           "beta"_a);
}

void bind_backends(py::module_& m) {
  py::class_<Backend> backends(m, "Backend");
  bind_messages(m, backends);
  backends
      .def(
          "pack",
          [](const Backend& backend, Address codes, Address scales, int num_experts, int first_row, int num_rows,
             PackedWeights packed) {
            backend.pack({at<uint8_t>(codes), at(scales), num_experts, first_row, num_rows, packed});
          },
          without_gil, "codes"_a, "scales"_a, "num_experts"_a, "first_row"_a, "num_rows"_a, "packed"_a)
      .def(
          "map_experts",
          [](const Backend& backend, Routing logical, int topk, Address table, int num_logical, int num_physical,
             int rank, Address physical) {
            backend.map_experts(
                {{logical, topk, rank, at<int>(physical)}, {at<int>(table), num_logical, num_physical}});
          },
          without_gil, "logical"_a, "topk"_a, "table"_a, "num_logical"_a, "num_physical"_a, "rank"_a, "physical"_a)
      .def(
          "place_experts",
          [](const Backend& backend, Routing logical, int topk, Address placement, int num_logical, int num_physical,
             int rank, Address physical, Address digest) {
            backend.place_experts({{logical, topk, rank, at<int>(physical)},
                                   {at<int64_t>(placement), num_logical, num_physical},
                                   at<uint32_t>(digest)});
          },
          without_gil, "logical"_a, "topk"_a, "placement"_a, "num_logical"_a, "num_physical"_a, "rank"_a, "physical"_a,
          "digest"_a)
      .def("take_turn", &Backend::take_turn)
      .def(
          "handshake",
          [](const Backend& backend, const Rank& rank, uint64_t nonce, Address echoes) {
            backend.handshake(rank, {nonce, at<uint64_t>(echoes)});
          },
          without_gil, "rank"_a, "nonce"_a, "echoes"_a)
      .def(
          "fused",
          [](const Backend& backend, const Rank& rank, TokenRows x, Routing routing, PackedWeights up,
             PackedWeights down, Activation activation, Address y, Address statistics, Timeline timeline,
             const std::optional<std::pair<PackedWeights, PackedWeights>>& shared, const IdentitySource& identity_source) {
            const auto [shared_up, shared_down] = shared.value_or(std::pair<PackedWeights, PackedWeights>());
            const Inputs inputs = Inputs::of(rank, x, routing);
            backend.fused(rank, {inputs, TileEstimate::of(rank.shape, inputs.jobs), up, down, activation, at<Bf16>(y),
                                 at<int>(statistics), timeline, shared_up, shared_down, identity_source});
          },
          without_gil, "rank"_a, "x"_a, "routing"_a, "up"_a, "down"_a, "activation"_a, "y"_a, "statistics"_a,
          "timeline"_a, "shared"_a, "identity_source"_a)
      .def(
          "dispatch",
          [](const Backend& backend, const Rank& rank, TokenRows x, Routing routing, StagedRows tokens,
             Address routing_weights, Address homes, Address rows_per_expert, Address statistics, const IdentitySource& identity_source) {
            const Inbox inbox{tokens, at<float>(routing_weights), at<Home>(homes)};
            backend.dispatch(
                rank, {Inputs::of(rank, x, routing), inbox, at<int>(rows_per_expert), at<int>(statistics), identity_source});
          },
          without_gil, "rank"_a, "x"_a, "routing"_a, "tokens"_a, "routing_weights"_a, "homes"_a, "rows_per_expert"_a,
          "statistics"_a, "identity_source"_a)
      .def(
          "stage",
          [](const Backend& backend, TokenRows x, int num_rows, StagedRows out) { backend.stage({x, num_rows, out}); },
          without_gil, "x"_a, "num_rows"_a, "out"_a)
      .def(
          "gemm",
          [](const Backend& backend, StagedRows tokens, PackedWeights weights, Grouping grouping, Address out,
             int num_workers, Address bias_factors) {
            backend.gemm({tokens, weights, grouping, at<Bf16>(out), num_workers, at<float>(bias_factors)});
          },
          without_gil, "tokens"_a, "weights"_a, "grouping"_a, "out"_a, "num_workers"_a, "bias_factors"_a)
      .def(
          "swiglu",
          [](const Backend& backend, Address gate_up, Address routing_weights, int intermediate, Grouping grouping,
             Activation activation, StagedRows out) {
            backend.swiglu({at<Bf16>(gate_up), at<float>(routing_weights), intermediate, grouping, activation, out});
          },
          without_gil, "gate_up"_a, "routing_weights"_a, "intermediate"_a, "grouping"_a, "activation"_a, "out"_a)
      .def(
          "combine",
          [](const Backend& backend, const Rank& rank, Address rows, Address homes, Grouping grouping, Routing routing,
             Address y, Address shared_rows) {
            backend.combine(rank,
                            {at<Bf16>(rows), at<Home>(homes), grouping, routing, at<Bf16>(y), at<Bf16>(shared_rows)});
          },
          without_gil, "rank"_a, "rows"_a, "homes"_a, "grouping"_a, "routing"_a, "y"_a, "shared_rows"_a);

  m.def("cpu_backend", []() -> std::unique_ptr<Backend> { return std::make_unique<cpu::CpuBackend>(); });
#ifdef MEGAMOE_WITH_CUDA
  m.attr("NVCC_VERSION") = MEGAMOE_NVCC_VERSION;
  m.attr("PORTABLE_ARCHITECTURES") = std::vector<int>{MEGAMOE_PORTABLE_ARCHITECTURES};
  m.def("cuda_backend", &kernels::make_backend, "device"_a, "stream"_a, "portable"_a, "shared_bytes_limit"_a);
#endif
}

}  // namespace
}  // namespace megamoe

PYBIND11_MODULE(_native, m) {
  megamoe::bind_constants(m);
  megamoe::bind_buffer(m);
  megamoe::bind_operands(m);
  megamoe::bind_backends(m);
}
