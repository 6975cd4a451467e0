#include "api/eager/prepared_calls.h"

#include <boost/container/small_vector.hpp>
#include <utility>

#include "api/eager/device_state.h"
#include "ops_info/op_info.h"
#include "program/lower/graph_lowering.h"

namespace partita::eager {

PreparedCall::PreparedCall(std::string_view op, const Attributes& attributes,
                           std::span<const Tensor> inputs, const DeviceState& device) {
  const OpInfo& info = InfoOf(op);
  OpTypes types{attributes};
  for (const Tensor& input : inputs) types.inputs.push_back(input.type());
  try {
    types.outputs = info.Infer(attributes, types.inputs);
  } catch (const InputError& error) {
    throw InputError("{}: {}", op, error.what());
  }
  for (const TensorType& type : types.outputs)
    outputs_.push_back(std::make_shared<const TensorType>(type));
  is_view_ = info.IsView();
  if (is_view_) return;
  Backend& backend = device.BackendFor(types.inputs);
  steps_ = std::move(LowerCall(WholeCall(std::string(op), std::move(types))).segments[0].steps);
  for (const Step& step : steps_) kernel_of_step_.push_back(kernels_.Prepare(step, backend));
}

void PreparedCall::Run(std::span<std::byte* const> operands, void* workspace) const {
  for (size_t i = 0; i < steps_.size(); ++i) {
    boost::container::small_vector<const void*, 8> reads;
    boost::container::small_vector<void*, 8> writes;
    for (const BufferId buffer : steps_[i].reads) reads.push_back(operands[buffer]);
    for (const BufferId buffer : steps_[i].writes) writes.push_back(operands[buffer]);
    kernel_of_step_[i]->Run({reads.data(), reads.size()}, {writes.data(), writes.size()},
                            workspace);
  }
}

const PreparedCall& PreparedCalls::Find(std::string_view op, const Attributes& attributes,
                                        std::span<const Tensor> inputs, const DeviceState& device) {
  constexpr size_t kMostCalls = 4096;
  key_.assign(op).push_back('\0');
  key_.append(attributes.ToString()).push_back('\0');
  for (const Tensor& input : inputs) {
    const auto& [dtype, shape] = input.type();
    key_.push_back(static_cast<char>(dtype));
    key_.push_back(static_cast<char>(shape.size()));
    key_.append(reinterpret_cast<const char*>(shape.data()), shape.size() * sizeof(int64_t));
  }
  if (const auto known = calls_.find(key_); known != calls_.end()) return known->second;
  if (calls_.size() >= kMostCalls) {
    device.backend->Synchronize();
    calls_.clear();
  }
  return calls_.try_emplace(key_, op, attributes, inputs, device).first->second;
}

}  // namespace partita::eager
