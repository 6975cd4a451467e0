#include "api/eager/operators.h"

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <iterator>

#include "api/eager/storage.h"

namespace partita::eager {
namespace {

using Outputs = boost::container::small_vector<Tensor, 2>;

std::vector<int64_t> IntsIn(const Array& array) {
  if (IsFloat(array.dtype()))
    throw InputError("an argument must hold integers, but this one is {}", NameOf(array.dtype()));
  return array.ToInts();
}

Outputs RunOperator(std::string_view op, std::span<const Tensor> inputs, const Arguments& arguments,
                    const std::optional<Device>& chosen) {
  const Device place = chosen ? *chosen : CurrentDevice();
  const std::shared_ptr<DeviceState>& device = place.state();
  const Operands operands(inputs, device);
  const PreparedCall& call = device->calls.Find(op, arguments, inputs, *device);
  Outputs outputs;
  if (call.is_view()) {
    const Tensor& viewed = inputs[0].storage()->device == device ? inputs[0] : operands[0];
    outputs.emplace_back(viewed.storage(), viewed.offset(), call.outputs()[0]);
    return outputs;
  }
  for (const auto& type : call.outputs()) outputs.push_back(NewTensor(device, type));
  const bool has_workspace = call.workspace_bytes() > 0;
  const Pool::Block workspace =
      has_workspace ? device->pool.Allocate(call.workspace_bytes()) : Pool::Block();
  // Only now, as each allocation may have moved the blocks before it.
  boost::container::small_vector<std::byte*, 8> addresses;
  for (size_t i = 0; i < inputs.size(); ++i) addresses.push_back(AddressOf(operands[i]).get());
  for (const Tensor& output : outputs) addresses.push_back(AddressOf(output).get());
  call.Run({addresses.data(), addresses.size()}, has_workspace ? workspace.address() : nullptr);
  return outputs;
}

}  // namespace

std::vector<int64_t> IntsOf(const std::vector<Tensor>& tensors) {
  std::vector<int64_t> all;
  for (const Tensor& tensor : tensors)
    std::ranges::copy(IntsIn(tensor.ToArray()), std::back_inserter(all));
  return all;
}

Arguments::Argument::Argument(std::string key, const Array& integers)
    : name(std::move(key)),
      value(integers.shape().empty() ? Value(IntsIn(integers)[0]) : Value(IntsIn(integers))) {}

Arguments::Arguments(std::initializer_list<Argument> arguments) {
  for (const Argument& argument : arguments) Set(argument.name, argument.value);
}

std::vector<Tensor> ApplyMany(std::string_view op, std::span<const Tensor> inputs,
                              const Arguments& arguments, const std::optional<Device>& device) {
  const Outputs outputs = RunOperator(op, inputs, arguments, device);
  return {outputs.begin(), outputs.end()};
}

Tensor Apply(std::string_view op, std::span<const Tensor> inputs, const Arguments& arguments,
             const std::optional<Device>& device) {
  Outputs outputs = RunOperator(op, inputs, arguments, device);
  if (outputs.size() != 1)
    throw InputError("{} has {} outputs here; use ApplyMany", op, outputs.size());
  return std::move(outputs[0]);
}

}  // namespace partita::eager
