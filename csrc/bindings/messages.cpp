// The collective transport's part of the Python module.
#include "bindings/common.h"

namespace megamoe {
namespace {

using Counts = std::vector<int>;  // one for each rank

Splits splits_of(const Counts& counts, const MessageFormat& format) {
  Splits splits = {};
  for (int peer = 0; peer < format.shape.num_ranks; ++peer)
    splits.first[peer + 1] = splits.first[peer] + counts.at(peer);
  return splits;
}

void bind_message_types(py::module_& m) {
  py::class_<MessageFormat>(m, "MessageFormat")
      .def(py::init<Shape, int, int>(), "shape"_a, "decode_tokens"_a, "chunk_tokens"_a)
      .def_property_readonly("line_bytes", [](const MessageFormat& f) { return f.lines(nullptr).line_bytes(); })
      .def_property_readonly("has_chunks", &MessageFormat::has_chunks)
      .def_property_readonly("header_bytes", &MessageFormat::header_bytes)
      .def_property_readonly("fixed_lines", &MessageFormat::fixed_lines);

  py::class_<Batch>(m, "Batch")
      .def(py::init([](const MessageFormat& format, int rank, bool quantizes, TokenRows x, Routing routing,
                       Address places, const IdentitySource& identity_source) {
             return Batch{.format = format,
                          .rank = rank,
                          .quantizes = quantizes,
                          .x = x,
                          .routing = routing,
                          .places = at<SendCounts>(places),
                          .identity_source = identity_source};
           }),
           "format"_a, "rank"_a, "quantizes"_a, "x"_a, "routing"_a, "places"_a, "identity_source"_a)
      .def("fixed",
           [](const Batch& batch) {
             // A larger batch will go in chunks, so these messages only announce it.
             const int size = batch.routing.num_tokens;
             return Payload{.batch = batch,
                            .first_token = 0,
                            .num_tokens = size <= batch.format.decode_tokens ? size : 0,
                            .is_fixed = true,
                            .lines = {},
                            .results = {}};
           })
      .def(
          "chunk",
          [](const Batch& batch, int index, const Counts& lines, const Counts& results) {
            const MessageFormat& format = batch.format;
            const int first = index * format.chunk_tokens;
            const int size = clamped(batch.routing.num_tokens - first, 0, format.chunk_tokens);
            return Payload{.batch = batch,
                           .first_token = first,
                           .num_tokens = size,
                           .is_fixed = false,
                           .lines = splits_of(lines, format),
                           .results = splits_of(results, format)};
          },
          "index"_a, "lines"_a, "results"_a);
  py::class_<Payload>(m, "Payload");
}

}  // namespace

void bind_messages(py::module_& m, py::class_<Backend>& backends) {
  bind_message_types(m);
  backends
      .def(
          "plan",
          [](const Backend& backend, const Batch& batch, Address lines) {
            backend.plan({batch, batch.format.lines(at<std::byte>(lines))});
          },
          without_gil, "batch"_a, "lines"_a)
      .def(
          "write_lines",
          [](const Backend& backend, const Payload& payload, Address lines, bool in_graph) {
            backend.write_lines({payload, payload.batch.format.lines(at<std::byte>(lines)), in_graph});
          },
          without_gil, "payload"_a, "lines"_a, "in_graph"_a)
      .def(
          "read_lines",
          [](const Backend& backend, const Rank& local, const MessageFormat& format, Address lines, int num_tokens,
             bool is_fixed, bool is_quantized) {
            backend.read_lines({.format = format,
                                .in = format.lines(at<std::byte>(lines)),
                                .num_tokens = num_tokens,
                                .is_fixed = is_fixed,
                                .is_quantized = is_quantized,
                                .local = local});
          },
          without_gil, "local"_a, "format"_a, "lines"_a, "num_tokens"_a, "is_fixed"_a, "is_quantized"_a)
      .def(
          "reply",
          [](const Backend& backend, const Rank& local, const MessageFormat& format, Address lines, int num_lines,
             const Counts& results, Address out) {
            backend.reply({.in = format.lines(at<std::byte>(lines)),
                           .num_lines = num_lines,
                           .num_ranks = format.shape.num_ranks,
                           .replies = splits_of(results, format),
                           .local = local,
                           .out = at<Bf16>(out)});
          },
          without_gil, "local"_a, "format"_a, "lines"_a, "num_lines"_a, "results"_a, "out"_a)
      .def(
          "sum_replies",
          [](const Backend& backend, const Rank& local, const Payload& payload, Address replies, Address shared_rows,
             Address shared_gates, Address y, Address received) {
            backend.sum_replies({.payload = payload,
                                 .replies = at<Bf16>(replies),
                                 .shared = {at<Bf16>(shared_rows), at<float>(shared_gates)},
                                 .y = at<Bf16>(y),
                                 .local = local,
                                 .received = payload.batch.format.lines(at<std::byte>(received))});
          },
          without_gil, "local"_a, "payload"_a, "replies"_a, "shared_rows"_a, "shared_gates"_a, "y"_a, "received"_a)
      .def(
          "count", [](const Backend& backend, Address count) { backend.count({at<uint32_t>(count)}); }, without_gil,
          "count"_a)
      .def(
          "fill_nan_if",
          [](const Backend& backend, Address flag, Address values, size_t num_values) {
            backend.fill_nan_if({at<uint32_t>(flag), at<Bf16>(values), num_values});
          },
          without_gil, "flag"_a, "values"_a, "num_values"_a);
}

}  // namespace megamoe
