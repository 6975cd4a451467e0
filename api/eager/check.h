#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/eager/function.h"
#include "api/eager/operators.h"

namespace partita::eager {

struct CheckOptions {
  std::optional<Device> device;  // By default the current one.
  // Floats may differ by this times 1 + their size. By default a few roundings to the coarsest of
  // their own type and the inputs'.
  std::optional<double> tolerance;
};

struct CheckResult {
  std::string mismatch;  // The first, in words. Empty if there is none.
  // Of the eager run: its outputs, and its copies of the inputs, as it left them.
  std::vector<Tensor> outputs;
  std::vector<Tensor> inputs;

  bool passed() const { return mismatch.empty(); }
};

// Runs it eagerly and compiled, each on copies of the inputs that start on the inputs' devices.
// Compares the outputs' types, values and devices, and the values that the inputs are left with.
CheckResult Check(const Function& function, const std::vector<Tensor>& inputs,
                  const CheckOptions& options = {});
// It leaves out an operator's private outputs.
CheckResult Check(std::string_view op, const std::vector<Tensor>& inputs,
                  const Arguments& arguments = {}, const CheckOptions& options = {});

}  // namespace partita::eager
