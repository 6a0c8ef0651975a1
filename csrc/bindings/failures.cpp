// What the Python module tells of a call that failed, and the identities that ranks compare.
#include <atomic>
#include <optional>

#include "bindings/common.h"

namespace megamoe {
namespace {

const char* describe(WaitSite site) {
  switch (site) {
    case WaitSite::kPeerRouting: return "routing";
    case WaitSite::kPeerReady: return "ready flag";
    case WaitSite::kPeerDone: return "done flag";
    case WaitSite::kRowsPulled: return "pulled tokens";
    case WaitSite::kRowsActivated: return "first GEMM";
    case WaitSite::kRowsRestaged: return "staged activations";
    case WaitSite::kRingRowsFree: return "free ring rows";
    case WaitSite::kEarlierCall: return "earlier call";
    case WaitSite::kNone: break;
  }
  return "";
}

std::string describe(WaitSite site, uint32_t value) {
  if (!expects_stamp(site)) return std::to_string(value);
  constexpr const char* kKinds[] = {"", "fused", "dispatch", "combine"};
  const Stamp stamp{value};
  if (stamp.kind() == CallKind::kNone) return "no call";
  const char* progress = stamp.phase() > 0 ? ", with tokens still to come" : "";
  return "call " + std::to_string(stamp.number()) + " (" + kKinds[int(stamp.kind())] + progress + ")";
}

void bind_identities(py::module_& m) {
  m.attr("INVALID_PLACEMENT") = kInvalidPlacement;
  m.attr("OTHER_RANKS_EXPERTS") = kOtherRanksExperts;
  m.attr("ORDINALS") = 1 << Identity::kOrdinalBits;
  py::class_<IdentitySource>(m, "IdentitySource")
      .def(py::init([](int64_t tag, uint16_t ordinal, uint16_t num_layers, uint16_t token_type,
                       Address placement_digest, Address slots) {
             return IdentitySource{
                 tag, ordinal, num_layers, token_type, at<uint32_t>(placement_digest), at<int64_t>(slots)};
           }),
           "tag"_a, "ordinal"_a, "num_layers"_a, "token_type"_a, "placement_digest"_a, "slots"_a)
      .def("with_tag_inverted", [](IdentitySource source) { return source.tag = ~source.tag, source; });
  py::class_<Identity>(m, "Identity")
      .def(py::init(&bits_as<Identity, std::array<int, Identity::kWords>>), "words"_a)
      .def_property_readonly("tag", &Identity::tag)
      .def_property_readonly("ordinal", [](const Identity& identity) { return identity.ordinal; })
      .def_property_readonly("token_type", [](const Identity& identity) { return identity.token_type; })
      .def_readonly("experts", &Identity::experts)
      .def("is_other_layer", &Identity::is_other_layer, "other"_a)
      .def("agrees_with", &Identity::agrees_with, "first"_a);
  py::class_<Disagreement>(m, "Disagreement")
      .def_readonly("peer", &Disagreement::peer)
      .def_readonly("first", &Disagreement::first)
      .def_readonly("theirs", &Disagreement::theirs);
}

}  // namespace

void bind_failures(py::module_& m, py::class_<Rank>& ranks) {
  bind_identities(m);
  py::enum_<Cause>(m, "Cause")
      .value("TIMEOUT", Cause::kTimeout)
      .value("OTHER_KIND_OF_CALL", Cause::kOtherKindOfCall)
      .value("PEER_GAVE_UP", Cause::kPeerGaveUp)
      .value("CANCELLED", Cause::kCancelled)
      .value("OVERLAP", Cause::kOverlap)
      .value("DISAGREEMENT", Cause::kDisagreement)
      .value("HOST_ERROR", Cause::kHostError);

  py::class_<Failure>(m, "Failure")
      .def_readonly("peer", &Failure::peer)
      .def_readonly("aborted_rank", &Failure::aborted_rank)
      .def_property_readonly("wait", [](const Failure& f) { return describe(f.site); })
      .def_property_readonly("expected", [](const Failure& f) { return describe(f.site, f.expected); })
      .def_property_readonly("seen", [](const Failure& f) { return describe(f.site, f.seen); });

  ranks
      .def(
          "cancel_waits",
          [](const Rank& rank, bool cancelled) { std::atomic_ref(rank.status->cancelled).store(cancelled); },
          "cancelled"_a)
      .def("failure", [](const Rank& rank) -> std::optional<std::tuple<Cause, Failure, Disagreement>> {
        const auto cause = Cause(std::atomic_ref(rank.status->cause).load(std::memory_order_acquire));
        if (cause == Cause::kNone) return std::nullopt;
        return std::tuple(cause, rank.status->failure, rank.status->disagreement);
      });
}

}  // namespace megamoe
