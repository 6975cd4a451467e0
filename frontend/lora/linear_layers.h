#pragma once

#include <optional>
#include <string>
#include <vector>

#include "frontend/lora/adapters.h"

namespace partita::lora {

// A product as a linear layer, in the letters of its equation.
struct LinearProduct {
  TensorId data = kNone;
  TensorId weight = kNone;
  std::string data_letters;
  std::string result_letters;
  char input = 0;
  char output = 0;
  bool has_inputs_first = false;
};

// Nothing unless the node sums over one dimension of a two-dimensional parameter, and gives its
// result the other.
std::optional<LinearProduct> AsLinearProduct(const Graph& graph, const Node& node);

// The name of the module that a weight of this name belongs to, by PyTorch's habit.
std::string ModuleOfWeight(const std::string& weight);

// In the model's order. A layer is adapted by default unless Model::linear_layers says otherwise,
// the graph shows it to be a head or a router, or it shares its weight.
std::vector<LinearLayer> FindLinearLayers(const Model& model);

}  // namespace partita::lora
