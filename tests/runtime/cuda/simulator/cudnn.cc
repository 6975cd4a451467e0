// Convolutions through the graph interface. The heuristics offer several engines, of which all but
// the last two have a fault that the back end must notice.
#include <cudnn_graph.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "graph/array.h"
#include "graph/error.h"
#include "tests/runtime/cuda/simulator/libraries.h"
#include "tests/runtime/cuda/simulator/node.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace {

using partita::DType;
using partita::Shape;
namespace simulator = partita::simulator;
using Name = cudnnBackendAttributeName_t;

// Every value is kept as 64 bits.
struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<Name, std::vector<int64_t>> values;
  bool finalized = false;

  int64_t Int(Name name) const { return values.at(name).at(0); }
  const Descriptor& Child(Name name) const { return *std::bit_cast<const Descriptor*>(Int(name)); }
};

struct Engine {
  std::vector<cudnnBackendNumericalNote_t> notes;
  int64_t workspace_bytes = 0;
  bool builds = true;
};

constexpr int kFirstGoodEngine = 4;
const std::array<Engine, 6> kEngines = {{{{CUDNN_NUMERICAL_NOTE_WINOGRAD}},
                                         {{CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}},
                                         {{}, 0, false},
                                         {{}, int64_t{1} << 40},
                                         {{CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP}, 512},
                                         {{}, 1024}}};

size_t BytesOf(cudnnBackendAttributeType_t type) {
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                    type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return wide ? 8 : 4;
}

int EngineIndexOf(const Descriptor& plan) {
  return plan.Child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).Int(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
}

const Engine& EngineOf(const Descriptor& plan) { return kEngines[EngineIndexOf(plan)]; }

// One operation's parts, and which of x, w and y it computes.
struct Operation {
  std::array<const Descriptor*, 3> tensors;
  const Descriptor* convolution;
  int result;
};

Operation OperationOf(const Descriptor& operation) {
  const auto with = [&](Name x, Name w, Name y, Name convolution, int result) -> Operation {
    return {{&operation.Child(x), &operation.Child(w), &operation.Child(y)},
            &operation.Child(convolution),
            result};
  };
  switch (operation.type) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return with(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, 0);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return with(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, 1);
    default:
      return with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, 2);
  }
}

// Adds to values[result] the product of the other two, for each triple that the convolution links.
bool Convolve(const Operation& operation, std::array<std::vector<double>, 3>& values) {
  const auto shape = [&](int i) {
    return operation.tensors[i]->values.at(CUDNN_ATTR_TENSOR_DIMENSIONS);
  };
  const Shape x = shape(0), w = shape(1), y = shape(2);
  const auto& settings = operation.convolution->values;
  const Shape& pads = settings.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  const Shape& strides = settings.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  const Shape& dilations = settings.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  if (pads.size() < 2 || pads != settings.at(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS)) return false;
  for (size_t d = 0; d < pads.size(); ++d) {
    const int64_t room = x[2 + d] + 2 * pads[d] - dilations[d] * (w[2 + d] - 1) - 1;
    if (room < 0 || y[2 + d] != room / strides[d] + 1) return false;
  }
  const auto steps = [&](int i) {
    return operation.tensors[i]->values.at(CUDNN_ATTR_TENSOR_STRIDES);
  };
  const Shape x_steps = steps(0), w_steps = steps(1), y_steps = steps(2);
  const int64_t outputs_per_group = y[1] / (x[1] / w[1]);
  const Shape taps(w.begin() + 2, w.end());
  const int result = operation.result;
  Shape output(y.size());
  Shape tap(taps.size());
  do {
    const int64_t y_at = std::inner_product(output.begin(), output.end(), y_steps.begin(), 0L);
    do {
      const int64_t first_channel = output[1] / outputs_per_group * w[1];
      std::array<int64_t, 3> at = {output[0] * x_steps[0] + first_channel * x_steps[1],
                                   output[1] * w_steps[0], y_at};
      bool inside = true;
      for (size_t d = 0; d < pads.size(); ++d) {
        const int64_t input = output[2 + d] * strides[d] + tap[d] * dilations[d] - pads[d];
        inside = inside && input >= 0 && input < x[2 + d];
        at[0] += input * x_steps[2 + d];
        at[1] += tap[d] * w_steps[2 + d];
      }
      for (int64_t c = 0; inside && c < w[1]; ++c, at[0] += x_steps[1], at[1] += w_steps[1]) {
        const int a = (result + 1) % 3;
        const int b = (result + 2) % 3;
        values[result][at[result]] += values[a][at[a]] * values[b][at[b]];
      }
    } while (partita::NextIndex(tap, taps));
  } while (partita::NextIndex(output, y));
  return true;
}

void Execute(const Descriptor& plan, const Descriptor& pack) {
  std::memset(std::bit_cast<void*>(pack.Int(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)), 0xFF,
              EngineOf(plan).workspace_bytes);
  const Operation operation = OperationOf(plan.Child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                              .Child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
                                              .Child(CUDNN_ATTR_OPERATIONGRAPH_OPS));
  const int64_t type = operation.tensors[0]->Int(CUDNN_ATTR_TENSOR_DATA_TYPE);
  const DType dtype = type == CUDNN_DATA_HALF       ? DType::kFloat16
                      : type == CUDNN_DATA_BFLOAT16 ? DType::kBFloat16
                                                    : DType::kFloat32;
  const std::vector<int64_t>& ids = pack.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  std::array<void*, 3> data = {};
  std::array<std::vector<double>, 3> values;
  for (int i = 0; i < 3; ++i) {
    const Descriptor& tensor = *operation.tensors[i];
    const auto place =
        std::ranges::find(ids, tensor.Int(CUDNN_ATTR_TENSOR_UNIQUE_ID)) - ids.begin();
    data[i] = std::bit_cast<void*>(pack.values.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(place));
    values[i].resize(partita::NumElements(tensor.values.at(CUDNN_ATTR_TENSOR_DIMENSIONS)));
    if (i == operation.result) continue;
    ConvertElements(data[i], dtype, values[i].data(), DType::kFloat64, values[i].size());
  }
  PARTITA_CHECK(Convolve(operation, values));
  const std::vector<double>& result = values[operation.result];
  ConvertElements(result.data(), DType::kFloat64, data[operation.result], dtype, result.size());
}

}  // namespace

const char* cudnnGetErrorString(cudnnStatus_t status) { return "simulated error"; }

void cudnnGetLastErrorString(char* message, size_t most) { message[0] = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion() { return 0; }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void** handle) {
  *handle = new Descriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void* handle) {
  delete static_cast<Descriptor*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(void* handle, Name name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void* values) {
  auto& descriptor = *static_cast<Descriptor*>(handle);
  if (descriptor.finalized) return CUDNN_STATUS_NOT_INITIALIZED;
  std::vector<int64_t>& kept = descriptor.values[name];
  kept.assign(count, 0);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(&kept[i], static_cast<const char*>(values) + i * BytesOf(type), BytesOf(type));
  }
  const bool is_draft = type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !descriptor.Child(name).finalized;
  return is_draft ? CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(void* handle) {
  auto& descriptor = *static_cast<Descriptor*>(handle);
  descriptor.finalized =
      descriptor.type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR || EngineOf(descriptor).builds;
  return descriptor.finalized ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

// A configuration and its engine are both copies of the heuristic, with the engine's index added.
cudnnStatus_t cudnnBackendGetAttribute(void* const handle, Name name, cudnnBackendAttributeType_t,
                                       int64_t most, int64_t* count, void* values) {
  const auto& descriptor = *static_cast<const Descriptor*>(handle);
  if (!descriptor.finalized) return CUDNN_STATUS_NOT_INITIALIZED;
  auto* const* results = static_cast<Descriptor* const*>(values);
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = kEngines.size();
    for (int64_t i = 0; i < std::min(most, *count); ++i) {
      *results[i] = descriptor;
      results[i]->values[CUDNN_ATTR_ENGINE_GLOBAL_INDEX] = {i};
    }
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    *results[0] = descriptor;
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    const auto& notes = kEngines[descriptor.Int(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)].notes;
    *count = std::ssize(notes);
    std::ranges::copy(notes, static_cast<cudnnBackendNumericalNote_t*>(values));
  } else if (name == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE) {
    *count = 0;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(values) = EngineOf(descriptor).workspace_bytes;
  } else {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, void* plan_handle, void* pack_handle) {
  const auto& plan = *static_cast<const Descriptor*>(plan_handle);
  const int algorithm = EngineIndexOf(plan) - kFirstGoodEngine;
  if (algorithm < 0) return CUDNN_STATUS_EXECUTION_FAILED;
  simulator::Enqueue(handle->stream,
                     [&plan, algorithm, pack = *static_cast<Descriptor*>(pack_handle)] {
                       Execute(plan, pack);
                       simulator::latest_run = {algorithm};
                       if (algorithm != simulator::kFastestAlgorithm)
                         simulator::LetTimePass(simulator::kSlowAlgorithmSeconds);
                     });
  return CUDNN_STATUS_SUCCESS;
}
