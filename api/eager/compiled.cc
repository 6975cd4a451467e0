#include "api/eager/compiled.h"

#include <utility>

#include "api/eager/storage.h"
#include "api/eager/trace.h"
#include "ops_info/op_info.h"
#include "ops_info/step/channels_last.h"
#include "program/lower/graph_lowering.h"
#include "runtime/executor.h"

namespace partita::eager {

struct Compiled::Parts {
  std::vector<TensorType> inputs;
  Graph graph;
  std::vector<BufferId> leaves;
  std::vector<GraphProgram::Result> results;
  Executor executor;
};

Compiled::Compiled(const Function& function, const std::vector<TensorType>& inputs,
                   const std::optional<Device>& device)
    : device_(device ? *device : CurrentDevice()) {
  Graph graph = KeepChannelsLast(Trace(function, inputs));
  GraphProgram lowered = LowerGraph(graph);
  DeviceState& state = *device_.state();
  const std::scoped_lock turn(state.queue);
  // One back end runs the whole program.
  Backend* backend = state.backend.get();
  for (const Node& node : graph.nodes) {
    if (&state.BackendFor(partita::TypesOf(graph, node).inputs) != state.backend.get())
      backend = state.reference.get();
  }
  parts_.reset(new Parts{inputs,
                         std::move(graph),
                         std::move(lowered.leaves),
                         std::move(lowered.results),
                         {std::move(lowered.program), *backend, DType::kFloat64}});
}

Compiled::~Compiled() {
  const std::scoped_lock turn(device_.state()->queue);
  parts_.reset();
}

std::vector<Tensor> Compiled::Run(const std::vector<Tensor>& inputs, int64_t seed) const {
  auto& [types, graph, leaves, results, executor] = *parts_;
  if (inputs.size() != types.size())
    throw InputError("the function was compiled for {} inputs, not {}", types.size(),
                     inputs.size());
  for (size_t i = 0; i < types.size(); ++i) {
    if (inputs[i].type() != types[i])
      throw InputError("input {} is {}, but the function was compiled for {}", i,
                       ToString(inputs[i].type()), ToString(types[i]));
  }
  std::vector<Tensor> outputs;
  {
    const Operands operands(inputs, device_.state());
    Backend& backend = *device_.state()->backend;
    for (size_t i = 0; i < inputs.size(); ++i)
      CopyOnDevice(backend, AddressOf(operands[i]), {executor.AddressOf(leaves[i])},
                   inputs[i].bytes());
    if (leaves.size() > inputs.size()) executor.Write(leaves.back(), RandomKeyOf(seed));
    executor.Run({}, 0, {});
    for (const auto& [buffer, type] : results) {
      const Tensor& output = outputs.emplace_back(
          NewTensor(device_.state(), std::make_shared<const TensorType>(type)));
      CopyOnDevice(backend, {executor.AddressOf(buffer)}, AddressOf(output), output.bytes());
    }
  }
  for (size_t i = 0; i < graph.updates.size(); ++i)
    inputs[graph.updates[i].parameter].Write(outputs[graph.outputs.size() + i]);
  outputs.resize(graph.outputs.size());
  return outputs;
}

}  // namespace partita::eager
