// The relay's part of the Python module. The GPU's relay is a library of its own, which takes a call's bytes.
#include "cpu/relay.h"

#include "bindings/common.h"

namespace megamoe {

void bind_relay(py::module_& m) {
  using relay::Call, relay::Layout;
  m.attr("RELAY_TEAMS_PER_SM") = relay::kTeamsPerBlock;
  m.attr("MAX_RELAY_TEAMS") = relay::kMaxTeams;
  py::class_<Layout>(m, "RelayLayout")
      .def(py::init(&Layout::of), "shape"_a, "own"_a, "ranks_per_node"_a)
      .def_readonly("num_bytes", &Layout::num_bytes)
      .def_readonly("num_nodes", &Layout::num_nodes)
      .def("partner", &Layout::partner, "rank"_a, "hop"_a)
      .def_property_readonly("byte_counts",
                             [](const Layout& layout) {
                               std::vector<size_t> offsets;
                               for (int team = 0; team < relay::kMaxTeams; ++team)
                                 offsets.push_back(layout.teams.offset + team * sizeof(relay::TeamState) +
                                                   offsetof(relay::TeamState, bytes_sent));
                               return offsets;
                             })
      .def(
          "address_for",
          [](const Layout& layout, int rank, int peer, const std::vector<Address>& addresses) {
            std::vector<std::byte*> pointers;
            for (const Address address : addresses) pointers.push_back(at<std::byte>(address));
            return Address(layout.address_for(rank, peer, pointers.data()));
          },
          "rank"_a, "peer"_a, "addresses"_a);

  py::class_<Call>(m, "RelayCall")
      .def(py::init([](const Rank& rank, const Layout& layout, const std::vector<uint64_t>& partners, int num_teams,
                       int most_put_bytes, const Routing& routing, int token_bytes, bool in_phases, bool has_shared,
                       const IdentitySource& identity_source) {
             Call call{.rank = rank,
                       .layout = layout,
                       .num_teams = num_teams,
                       .most_put_bytes = most_put_bytes,
                       .routing = routing,
                       .token_bytes = token_bytes,
                       .in_phases = in_phases,
                       .has_shared = has_shared,
                       .identity_source = identity_source};
             for (int hop = 0; hop < layout.num_nodes; ++hop) call.partners[hop] = partners.at(hop);
             return call;
           }),
           "rank"_a, "layout"_a, "partners"_a, "num_teams"_a, "most_put_bytes"_a, "routing"_a, "token_bytes"_a,
           "in_phases"_a, "has_shared"_a, "identity_source"_a)
      .def("__bytes__", [](const Call& call) { return py::bytes(reinterpret_cast<const char*>(&call), sizeof(call)); })
      .def("run_on_cpu", &cpu::run_relay, without_gil)
      .def("abandon_on_cpu", [](const Call& call) { cpu::abandon_call(call.rank); });
}

}  // namespace megamoe
