#include "api/eager/check.h"

#include <algorithm>
#include <cmath>

#include "api/eager/compiled.h"
#include "api/eager/trace.h"
#include "ops_info/op_info.h"

namespace partita::eager {
namespace {

double UsualTolerance(DType dtype) {
  return dtype == DType::kFloat64   ? 1e-12
         : dtype == DType::kFloat32 ? 1e-5
         : dtype == DType::kFloat16 ? 4e-3
                                    : 3e-2;
}

std::vector<Tensor> CopiesOf(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) copies.push_back(tensor.Copy(tensor.device()));
  return copies;
}

template <typename T, typename Agree>
std::string FirstDifference(const std::vector<T>& eager, const std::vector<T>& compiled,
                            const Agree& agree) {
  const auto [a, b] = std::ranges::mismatch(eager, compiled, agree);
  if (a == eager.end()) return "";
  return fmt::format("has {} eagerly and {} compiled, at element {}", *a, *b, a - eager.begin());
}

std::string Difference(const Tensor& eager, const Tensor& compiled, double of_inputs,
                       const CheckOptions& options) {
  if (eager.type() != compiled.type())
    return fmt::format("is {} eagerly and {} compiled", ToString(eager.type()),
                       ToString(compiled.type()));
  if (!IsFloat(eager.dtype()))
    return FirstDifference(eager.ToArray().ToInts(), compiled.ToArray().ToInts(), std::equal_to());
  const double tolerance =
      options.tolerance.value_or(std::max(UsualTolerance(eager.dtype()), of_inputs));
  return FirstDifference(eager.ToArray().ToDoubles(), compiled.ToArray().ToDoubles(),
                         [&](double a, double b) {
                           if (!std::isfinite(a) || !std::isfinite(b))
                             return a == b || (std::isnan(a) && std::isnan(b));
                           return std::abs(a - b) <= tolerance * (1 + std::abs(b));
                         });
}

template <typename T>
std::vector<T> WithoutPrivate(std::string_view op, std::vector<T> outputs) {
  for (int i = std::ssize(outputs) - 1; i >= 0; --i) {
    if (InfoOf(op).IsPrivate(i)) outputs.erase(outputs.begin() + i);
  }
  return outputs;
}

// Runs the compiled side, and compares.
std::string Mismatch(const CheckResult& eager, const Function& function,
                     const std::vector<Tensor>& given, const Device& device,
                     const CheckOptions& options) {
  const std::vector<Tensor> inputs = CopiesOf(given);
  double of_inputs = 0;  // A fused kernel skips roundings to their types, whatever the output's is.
  for (const Tensor& input : inputs) {
    if (IsFloat(input.dtype())) of_inputs = std::max(of_inputs, UsualTolerance(input.dtype()));
  }
  const std::vector<Tensor> outputs = Compiled(function, TypesOf(inputs), device).Run(inputs);
  if (eager.outputs.size() != outputs.size())
    return fmt::format("there are {} outputs eagerly and {} compiled", eager.outputs.size(),
                       outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (eager.outputs[i].device() != device || outputs[i].device() != device) {
      return fmt::format("output {} is on {} eagerly and on {} compiled, where {} was asked for", i,
                         eager.outputs[i].device().name(), outputs[i].device().name(),
                         device.name());
    }
    if (const std::string how = Difference(eager.outputs[i], outputs[i], of_inputs, options);
        !how.empty())
      return fmt::format("output {} {}", i, how);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const std::string how = Difference(eager.inputs[i], inputs[i], of_inputs, options);
        !how.empty())
      return fmt::format("afterwards, input {} {}", i, how);
  }
  return "";
}

}  // namespace

CheckResult Check(const Function& function, const std::vector<Tensor>& inputs,
                  const CheckOptions& options) {
  const Device device = options.device ? *options.device : CurrentDevice();
  CheckResult result{.inputs = CopiesOf(inputs)};
  result.outputs = Run(function, result.inputs, device);
  result.mismatch = Mismatch(result, function, inputs, device, options);
  return result;
}

CheckResult Check(std::string_view op, const std::vector<Tensor>& inputs,
                  const Arguments& arguments, const CheckOptions& options) {
  const Device device = options.device ? *options.device : CurrentDevice();
  CheckResult result{.inputs = CopiesOf(inputs)};
  result.outputs = WithoutPrivate(op, ApplyMany(op, result.inputs, arguments, device));
  const auto function = [&](const std::vector<Value>& values) {
    return WithoutPrivate(op, values.at(0).builder().ApplyMany(op, values, arguments));
  };
  result.mismatch = Mismatch(result, function, inputs, device, options);
  return result;
}

}  // namespace partita::eager
