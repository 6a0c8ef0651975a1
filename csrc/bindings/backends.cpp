// The back ends and their operations, in the Python module.
#include <optional>

#include "bindings/common.h"
#include "cpu/backend.h"
#ifdef MEGAMOE_WITH_CUDA
#include "kernels/backend.h"
#endif

namespace megamoe {

void bind_backends(py::module_& m) {
  py::class_<Backend> backends(m, "Backend");
  bind_messages(m, backends);
  bind_router(m, backends);
  bind_training(m, backends);
  backends
      .def(
          "pack",
          [](const Backend& backend, Address codes, Address scales, Address zero_points, Address factors,
             int num_experts, int first_row, int num_rows, PackedWeights packed) {
            backend.pack({.codes = at<uint8_t>(codes),
                          .scales = at(scales),
                          .zero_points = at<uint8_t>(zero_points),
                          .factors = at<float>(factors),
                          .num_experts = num_experts,
                          .first_row = first_row,
                          .num_rows = num_rows,
                          .packed = packed});
          },
          without_gil, "codes"_a, "scales"_a, "zero_points"_a, "factors"_a, "num_experts"_a, "first_row"_a,
          "num_rows"_a, "packed"_a)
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
             const std::optional<std::pair<PackedWeights, PackedWeights>>& shared, Address shared_rows,
             Address shared_gates, const IdentitySource& identity_source) {
            const auto [shared_up, shared_down] = shared.value_or(std::pair<PackedWeights, PackedWeights>());
            const Inputs inputs = Inputs::of(rank, x, routing, has_scales(tokens_for(up.encoding)));
            backend.fused(rank, {.inputs = inputs,
                                 .estimate = TileEstimate::of(rank.shape, inputs.jobs),
                                 .up = up,
                                 .down = down,
                                 .activation = activation,
                                 .y = at<Bf16>(y),
                                 .statistics = at<int>(statistics),
                                 .timeline = timeline,
                                 .shared_up = shared_up,
                                 .shared_down = shared_down,
                                 .shared = {at<Bf16>(shared ? y : shared_rows), at<float>(shared_gates)},
                                 .identity_source = identity_source});
          },
          without_gil, "rank"_a, "x"_a, "routing"_a, "up"_a, "down"_a, "activation"_a, "y"_a, "statistics"_a,
          "timeline"_a, "shared"_a, "shared_rows"_a, "shared_gates"_a, "identity_source"_a)
      .def(
          "dispatch",
          [](const Backend& backend, const Rank& rank, uint8_t token_type, TokenRows x, Routing routing,
             StagedRows tokens, Address routing_weights, Address homes, Address rows_per_expert, Address statistics,
             const IdentitySource& identity_source) {
            const Inbox inbox{tokens, at<float>(routing_weights), at<Home>(homes)};
            backend.dispatch(rank, {.tokens = TokenId(token_type),
                                    .inputs = Inputs::of(rank, x, routing, has_scales(TokenId(token_type))),
                                    .inbox = inbox,
                                    .rows_per_expert = at<int>(rows_per_expert),
                                    .statistics = at<int>(statistics),
                                    .identity_source = identity_source});
          },
          without_gil, "rank"_a, "token_type"_a, "x"_a, "routing"_a, "tokens"_a, "routing_weights"_a, "homes"_a,
          "rows_per_expert"_a, "statistics"_a, "identity_source"_a)
      .def(
          "stage",
          [](const Backend& backend, uint8_t token_type, TokenRows x, int num_rows, StagedRows out) {
            backend.stage({TokenId(token_type), x, num_rows, out});
          },
          without_gil, "token_type"_a, "x"_a, "num_rows"_a, "out"_a)
      .def(
          "gemm",
          [](const Backend& backend, StagedRows tokens, PackedWeights weights, Grouping grouping, Address out,
             int num_workers, Address bias_factors) {
            backend.gemm({.tokens = tokens,
                          .weights = weights,
                          .grouping = grouping,
                          .out = at<Bf16>(out),
                          .num_workers = num_workers,
                          .bias_factors = at<float>(bias_factors)});
          },
          without_gil, "tokens"_a, "weights"_a, "grouping"_a, "out"_a, "num_workers"_a, "bias_factors"_a)
      .def(
          "swiglu",
          [](const Backend& backend, uint8_t token_type, Address gate_up, Address routing_weights, int intermediate,
             Grouping grouping, Activation activation, StagedRows out) {
            backend.swiglu({.tokens = TokenId(token_type),
                            .gate_up = at<Bf16>(gate_up),
                            .routing_weights = at<float>(routing_weights),
                            .intermediate = intermediate,
                            .grouping = grouping,
                            .activation = activation,
                            .out = out});
          },
          without_gil, "token_type"_a, "gate_up"_a, "routing_weights"_a, "intermediate"_a, "grouping"_a, "activation"_a,
          "out"_a)
      .def(
          "combine",
          [](const Backend& backend, const Rank& rank, Address rows, Address homes, Grouping grouping, Routing routing,
             Address y, Address shared_rows, Address shared_gates) {
            backend.combine(rank, {.rows = at<Bf16>(rows),
                                   .homes = at<Home>(homes),
                                   .grouping = grouping,
                                   .routing = routing,
                                   .y = at<Bf16>(y),
                                   .shared = {at<Bf16>(shared_rows), at<float>(shared_gates)}});
          },
          without_gil, "rank"_a, "rows"_a, "homes"_a, "grouping"_a, "routing"_a, "y"_a, "shared_rows"_a,
          "shared_gates"_a);

  m.def("cpu_backend", []() -> std::unique_ptr<Backend> { return std::make_unique<cpu::CpuBackend>(); });
#ifdef MEGAMOE_WITH_CUDA
  m.attr("NVCC_VERSION") = MEGAMOE_NVCC_VERSION;
  m.attr("PORTABLE_ARCHITECTURES") = std::vector<int>{MEGAMOE_PORTABLE_ARCHITECTURES};
  m.def("cuda_backend", &kernels::make_backend, "device"_a, "stream"_a, "portable"_a, "shared_bytes_limit"_a);
#endif
}

}  // namespace megamoe
