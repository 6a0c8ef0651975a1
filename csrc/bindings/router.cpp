// The router's part of the Python module.
#include "bindings/common.h"

namespace megamoe {

void bind_router(py::module_& m, py::class_<Backend>& backends) {
  using namespace router;
  py::enum_<Scoring>(m, "Scoring")
      .value("SOFTMAX", Scoring::kSoftmax)
      .value("SIGMOID", Scoring::kSigmoid)
      .value("SQRTSOFTPLUS", Scoring::kSqrtSoftplus);
  py::class_<Rule>(m, "RouterRule")
      .def(py::init<Scoring, int, int, int, bool, float>(), "scoring"_a, "topk"_a, "num_groups"_a, "topk_groups"_a,
           "renormalize"_a, "scale"_a);
  py::class_<Sizes>(m, "RouterSizes")
      .def(py::init<int, int, int, bool>(), "num_tokens"_a, "hidden"_a, "num_experts"_a, "gate_is_fp32"_a)
      .def_property_readonly("num_parts", &Sizes::num_parts);

  using BiasOperand = std::pair<Address, bool>;
  backends.def(
      "route",
      [](const Backend& backend, Sizes sizes, Rule rule, Address x, Address gate, BiasOperand gate_bias,
         BiasOperand selection_bias, Address is_padding, Address parts, Address logits, Address ids, Address weights) {
        backend.route({.sizes = sizes,
                       .rule = rule,
                       .x = at<Bf16>(x),
                       .gate = at(gate),
                       .gate_bias = {at(gate_bias.first), gate_bias.second},
                       .selection_bias = {at(selection_bias.first), selection_bias.second},
                       .is_padding = at<bool>(is_padding),
                       .parts = at<float>(parts),
                       .logits = at<float>(logits),
                       .ids = at<int64_t>(ids),
                       .weights = at<float>(weights)});
      },
      without_gil, "sizes"_a, "rule"_a, "x"_a, "gate"_a, "gate_bias"_a, "selection_bias"_a, "is_padding"_a, "parts"_a,
      "logits"_a, "ids"_a, "weights"_a);
}

}  // namespace megamoe
