// The backward pass's part of the Python module.
#include "bindings/common.h"

namespace megamoe {

void bind_training(py::module_& m, py::class_<Backend>& backends) {
  using namespace training;
  py::class_<OrderedRows>(m, "OrderedRows")
      .def(py::init(
               [](StagedRows rows, Address places, int width) { return OrderedRows{rows, at<int>(places), width}; }),
           "rows"_a, "places"_a, "width"_a);
  py::class_<ExpertRows>(m, "ExpertRows")
      .def(py::init([](Address first_rows, Address counts, int num_experts, int max_rows) {
             return ExpertRows{at<int>(first_rows), at<int>(counts), num_experts, max_rows};
           }),
           "first_rows"_a, "counts"_a, "num_experts"_a, "max_rows"_a);

  backends.def(
      "activation_gradient",
      [](const Backend& backend, ExpertRows experts, Address expert_of_row, Activation activation, int intermediate,
         Address gate_up, OrderedRows tokens, Address weights, std::pair<Address, bool> bias, Address routing_weights,
         Address hidden_gradient, Address hidden_gradient_places, StagedRows hidden, StagedRows gate_up_gradient,
         Address routing_gradient) {
        backend.activation_gradient({.experts = experts,
                                     .expert_of_row = at<int>(expert_of_row),
                                     .activation = activation,
                                     .intermediate = intermediate,
                                     .gate_up = at<Bf16>(gate_up),
                                     .tokens = tokens,
                                     .weights = at<Bf16>(weights),
                                     .bias = {at(bias.first), bias.second},
                                     .routing_weights = at<float>(routing_weights),
                                     .hidden_gradient = at<Bf16>(hidden_gradient),
                                     .hidden_gradient_places = at<int>(hidden_gradient_places),
                                     .hidden = hidden,
                                     .gate_up_gradient = gate_up_gradient,
                                     .routing_gradient = at<float>(routing_gradient)});
      },
      without_gil, "experts"_a, "expert_of_row"_a, "activation"_a, "intermediate"_a, "gate_up"_a, "tokens"_a,
      "weights"_a, "bias"_a, "routing_weights"_a, "hidden_gradient"_a, "hidden_gradient_places"_a, "hidden"_a,
      "gate_up_gradient"_a, "routing_gradient"_a);
  backends.def(
      "weight_gradient",
      [](const Backend& backend, ExpertRows experts, OrderedRows outputs, OrderedRows inputs, Address out,
         bool accumulates,
         int num_workers) { backend.weight_gradient({experts, outputs, inputs, at(out), accumulates, num_workers}); },
      without_gil, "experts"_a, "outputs"_a, "inputs"_a, "out"_a, "accumulates"_a, "num_workers"_a);
}

}  // namespace megamoe
