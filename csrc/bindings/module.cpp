// The Python module. It takes addresses, not tensors, so that it is tied to no version of PyTorch;
// the Python package checks every tensor first.
#include <array>

#include "bindings/common.h"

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
  m.attr("LINE_BYTES") = kLineBytes;
  m.attr("FEATURE_STEP") = kFeatureStep;
  m.attr("BLOCK_ROWS") = kBlockRows;
  m.attr("ROW_ALIGNMENT") = kRowAlignment;
  m.attr("WEIGHT_FORMAT_VERSION") = kWeightFormatVersion;
  m.attr("STATUS_BYTES") = sizeof(Status);
  m.attr("CALL_NUMBERS") = Stamp{UINT32_MAX}.number() + 1;
  m.attr("TRACK_NAMES") = std::to_array(kTrackNames);
  m.attr("ACTIVITY_NAMES") = std::to_array(kActivityNames);
}

}  // namespace
}  // namespace megamoe

PYBIND11_MODULE(_native, m) {
  megamoe::bind_constants(m);
  megamoe::bind_formats(m);
  megamoe::bind_buffer(m);
  megamoe::bind_operands(m);
  megamoe::bind_backends(m);
  megamoe::bind_relay(m);
}
