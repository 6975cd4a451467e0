#include "tests/frontend/onnx/run_graph.h"

#include "ops_info/op_info.h"

namespace partita {
namespace {

std::vector<Array> RunKernel(Backend& backend, const Call& call, const std::vector<Array>& inputs) {
  const std::unique_ptr<Kernel> kernel = backend.Prepare(call);
  std::vector<DeviceMemory> memory;
  const auto allocate = [&](int64_t bytes) {
    return memory.emplace_back(backend.Allocate(bytes)).get();
  };
  std::vector<const void*> sources;
  for (const Array& input : inputs) {
    std::byte* buffer = allocate(input.bytes());
    backend.Upload(input.data(), buffer, input.bytes());
    sources.push_back(buffer);
  }
  std::vector<Array> outputs;
  std::vector<void*> targets;
  for (const TensorType& type : call.outputs) {
    targets.push_back(allocate(outputs.emplace_back(type.dtype, type.shape).bytes()));
  }
  kernel->Run(sources, targets, allocate(kernel->WorkspaceBytes()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    backend.Download(targets[i], outputs[i].data(), outputs[i].bytes());
  }
  return outputs;
}

}  // namespace

std::vector<Array> RunGraph(const Graph& graph, const LeafValues& leaves, Backend* backend) {
  std::vector<Array> values(graph.tensors.size());
  for (size_t t = 0; t < values.size(); ++t) {
    const Tensor& tensor = graph.tensors[t];
    if (tensor.kind == TensorKind::kComputed) continue;
    values[t] =
        tensor.kind == TensorKind::kConstant ? tensor.value : leaves(tensor).CastTo(tensor.dtype);
    PARTITA_CHECK(values[t].shape() == tensor.shape);
  }
  for (const Node& node : graph.nodes) {
    const Call call = WholeCall(node.op, TypesOf(graph, node));
    std::vector<Array> inputs;
    inputs.reserve(node.inputs.size());
    for (const TensorId input : node.inputs) inputs.push_back(values[input]);
    const OpInfo& info = InfoOf(node.op);
    const bool has_kernel = backend != nullptr && !info.IsView() && !info.Moves(call);
    const std::vector<Array> outputs =
        has_kernel ? RunKernel(*backend, call, inputs) : EvaluateReference(call, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) values[node.outputs[i]] = outputs[i];
  }
  return values;
}

}  // namespace partita
