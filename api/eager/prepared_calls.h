#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "api/eager/tensor.h"
#include "graph/attributes.h"
#include "program/program.h"
#include "runtime/step_kernels.h"

namespace partita::eager {

// An operator for given types, ready to run on one device.
class PreparedCall {
 public:
  // Throws InputError.
  PreparedCall(std::string_view op, const Attributes& attributes, std::span<const Tensor> inputs,
               const DeviceState& device);

  bool is_view() const { return is_view_; }
  const std::vector<std::shared_ptr<const TensorType>>& outputs() const { return outputs_; }
  int64_t workspace_bytes() const { return kernels_.workspace_bytes(); }

  // `operands` are the inputs' addresses, then the outputs'.
  void Run(std::span<std::byte* const> operands, void* workspace) const;

 private:
  bool is_view_ = false;
  std::vector<std::shared_ptr<const TensorType>> outputs_;
  std::vector<Step> steps_;
  StepKernels kernels_;
  std::vector<Kernel*> kernel_of_step_;
};

// The calls that a device has met, since preparing one takes far longer than a small one runs.
class PreparedCalls {
 public:
  // The result lasts until the next call.
  const PreparedCall& Find(std::string_view op, const Attributes& attributes,
                           std::span<const Tensor> inputs, const DeviceState& device);

 private:
  std::unordered_map<std::string, PreparedCall> calls_;
  std::string key_;  // Kept, so that a lookup allocates nothing.
};

}  // namespace partita::eager
