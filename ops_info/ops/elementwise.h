#pragma once

#include <array>
#include <initializer_list>
#include <string_view>

#include "ops_info/op_info.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {

// y = op(a) or y = op(a, b), and the gradient of y.
struct ElementwiseOperands {
  Value dy;
  Value a;
  Value b;
  Value y;
};

// What scalar_functions.h does not say about an elementwise operator.
struct ElementwiseRow {
  // One input's gradient in the output's shape; the sum over broadcast dimensions is added.
  using Gradient = Value (*)(const ElementwiseOperands&);
  struct Range {
    double low = -3;
    double high = 3;
  };

  ScalarOp op;
  std::string_view summary;
  std::array<Gradient, 2> gradients = {};
  Autocast autocast = Autocast::kFollow;
  std::array<Range, 2> sample_ranges = {};  // Of float inputs.
  Smoothness smoothness = Smoothness::kSmooth;
};

// As RegisterOp, for each row.
bool RegisterElementwise(std::initializer_list<ElementwiseRow> rows);

}  // namespace partita
