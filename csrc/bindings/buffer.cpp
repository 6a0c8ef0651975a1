// A buffer's shape, its layout and its rank, in the Python module.
#include "bindings/common.h"

namespace megamoe {

void bind_buffer(py::module_& m) {
  py::class_<Shape>(m, "Shape")
      .def(py::init([](int ranks, int experts, int max_tokens, int topk, int hidden, int intermediate,
                       int widest_intermediate, int value_bytes) {
             return Shape{.num_ranks = ranks,
                          .num_experts = experts,
                          .local_experts = experts / ranks,
                          .max_tokens = max_tokens,
                          .topk = topk,
                          .hidden = hidden,
                          .intermediate = intermediate,
                          .widest_intermediate = widest_intermediate,
                          .value_bytes = value_bytes};
           }),
           "num_ranks"_a, "num_experts"_a, "max_tokens"_a, "topk"_a, "hidden"_a, "intermediate"_a,
           "widest_intermediate"_a, "value_bytes"_a)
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
      .def(py::init([](const Shape& shape, const BufferLayout& layout, int index, int num_workers, bool has_relay,
                       uint64_t timeout_ns, Address status, Address scratch, const std::vector<Address>& symmetric,
                       py::handle /*owner*/) {
             Rank rank{.shape = shape,
                       .layout = layout,
                       .index = index,
                       .num_workers = num_workers,
                       .has_relay = has_relay,
                       .timeout_ns = timeout_ns,
                       .status = at<Status>(status),
                       .pulled = layout.outbox,
                       .pushed = layout.results,
                       .scratch = at<std::byte>(scratch),
                       .symmetric = {}};
             for (int peer = 0; peer < shape.num_ranks; ++peer)
               rank.symmetric[peer] = at<std::byte>(symmetric.at(peer));
             return rank;
           }),
           "shape"_a, "layout"_a, "index"_a, "num_workers"_a, "has_relay"_a, "timeout_ns"_a, "status"_a, "scratch"_a,
           "symmetric"_a, "owner"_a, py::keep_alive<1, 11>())  // The owner of the memory lives as long as the rank.
      .def(
          "pull_from",
          [](Rank& rank, Address outbox) { rank.pulled.offset = outbox - Address(rank.symmetric[rank.index]); },
          "outbox"_a)
      .def(
          "push_to",
          [](Rank& rank, Address slots) { rank.pushed.offset = slots - Address(rank.symmetric[rank.index]); },
          "slots"_a)
      .def("alone", &Rank::alone, "intermediate"_a)
      .def(
          "narrowed",
          [](Rank rank, int max_tokens, int hidden) {
            rank.shape.max_tokens = lesser(rank.shape.max_tokens, max_tokens);
            rank.shape.hidden = lesser(rank.shape.hidden, hidden);
            return rank;
          },
          "max_tokens"_a, "hidden"_a, py::keep_alive<0, 1>())
      .def_readwrite("num_workers", &Rank::num_workers)
      .def_property_readonly("placement_digest", [](const Rank& rank) {
        return Address(&rank.own(rank.layout.control)->placement_digest.value);
      });
  bind_failures(m, ranks);
}

}  // namespace megamoe
