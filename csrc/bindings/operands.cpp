// The arguments of the operations, in the Python module.
#include "bindings/common.h"

namespace megamoe {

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
           "ids"_a, "ids_are_64_bit"_a, "weights"_a, "num_tokens"_a)
      .def_readonly("num_tokens", &Routing::num_tokens);
  py::class_<PackedWeights>(m, "PackedWeights")
      .def(py::init([](Address blocks, Address row_scales, int num_rows, int k, bool gated, uint8_t encoding,
                       int num_groups, int record_bytes, Address bias, bool bias_is_bf16) {
             return PackedWeights{.blocks = at<uint8_t>(blocks),
                                  .row_scales = at<float>(row_scales),
                                  .num_rows = num_rows,
                                  .k = k,
                                  .gated = gated,
                                  .encoding = Encoding(encoding),
                                  .bias = {at(bias), bias_is_bf16},
                                  .groups = WeightGroups::of(k, num_groups, record_bytes)};
           }),
           "blocks"_a, "row_scales"_a, "num_rows"_a, "k"_a, "gated"_a, "encoding"_a, "num_groups"_a, "record_bytes"_a,
           "bias"_a, "bias_is_bf16"_a);
  py::class_<StagedRows>(m, "StagedRows")
      .def(py::init([](Address codes, Address scales, int capacity) {
             return StagedRows{at<uint8_t>(codes), at<float>(scales), capacity};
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
      .value("SITU", ActivationKind::kSitu)
      .value("GEGLU", ActivationKind::kGeglu)
      .value("RELU2", ActivationKind::kRelu2);
  py::class_<Activation>(m, "Activation")
      .def(py::init<float, bool, ActivationKind, float, float>(), "clamp"_a, "fast_math"_a, "kind"_a, "alpha"_a,
           "beta"_a)
      .def_property_readonly("is_gated", &Activation::is_gated);
}

}  // namespace megamoe
