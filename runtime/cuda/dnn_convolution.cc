#include "runtime/cuda/dnn_convolution.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>

#include "graph/error.h"

namespace partita::cuda {
namespace {

// The identifiers of x, w and y.
constexpr std::array<int64_t, 3> kIds = {1, 2, 3};
// The most that any engine asks for.
constexpr int64_t kAlignment = 16;

struct OperationNames {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t x, w, y, convolution, alpha, beta;
};

// In the order of ConvolutionShape::Result.
constexpr std::array<OperationNames, 3> kOperations = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
}};

cudnnDataType_t TypeOf(DType dtype) {
  if (dtype == DType::kFloat16) return CUDNN_DATA_HALF;
  return dtype == DType::kBFloat16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
}

Shape ChannelsLastStrides(Shape shape) {
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  Shape strides = RowMajorStrides(shape);
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}

DnnDescriptor DescribeTensor(int64_t id, DType dtype, const Shape& shape) {
  return DnnDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, TypeOf(dtype))
      .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .Set(CUDNN_ATTR_TENSOR_STRIDES, ChannelsLastStrides(shape))
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, kAlignment)
      .Finalize();
}

DnnDescriptor DescribeOperation(const ConvolutionShape& shape) {
  const DnnDescriptor convolution =
      DnnDescriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
          .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
               CUDNN_CROSS_CORRELATION)
          .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::ssize(shape.pads))
          .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, shape.pads)
          .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, shape.pads)
          .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, shape.dilations)
          .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, shape.strides)
          .Finalize();
  const OperationNames& names = kOperations[static_cast<size_t>(shape.result)];
  return DnnDescriptor(names.type)
      .Set(names.x, DescribeTensor(kIds[0], shape.dtype, shape.x))
      .Set(names.w, DescribeTensor(kIds[1], shape.dtype, shape.w))
      .Set(names.y, DescribeTensor(kIds[2], shape.dtype, shape.y))
      .Set(names.convolution, convolution)
      .Set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .Set(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
      .Finalize();
}

DnnDescriptor DescribeGraph(const DnnTarget& target, const ConvolutionShape& shape) {
  DnnDescriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, DescribeOperation(shape));
  if (target.handle != nullptr) {
    graph.Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
  }
  return graph.Finalize();
}

// Best first.
std::vector<DnnDescriptor> Suggestions(const DnnTarget& target, const DnnDescriptor& graph,
                                       cudnnBackendHeurMode_t mode) {
  DnnDescriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (target.handle == nullptr) {
    heuristic.Set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
                  DnnDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
                      .Set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                           target.description.c_str(), std::ssize(target.description) + 1)
                      .Finalize());
  }
  if (!heuristic.TryFinalize()) return {};
  const int64_t count =
      heuristic.Get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, nullptr, 0);
  return heuristic.GetDescriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                                  count);
}

// What cuDNN says of an engine.
struct Notes {
  explicit Notes(const DnnDescriptor& configuration)
      : numerical(CUDNN_NUMERICAL_NOTE_TYPE_COUNT), behavior(CUDNN_BEHAVIOR_NOTE_TYPE_COUNT) {
    const DnnDescriptor engine =
        configuration
            .GetDescriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
            .at(0);
    numerical.resize(engine.Get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                numerical.data(), std::ssize(numerical)));
    behavior.resize(engine.Get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                               behavior.data(), std::ssize(behavior)));
  }

  bool Has(cudnnBackendNumericalNote_t note) const {
    return std::ranges::count(numerical, note) > 0;
  }
  bool Has(cudnnBackendBehaviorNote_t note) const { return std::ranges::count(behavior, note) > 0; }

  bool IsFaithful(const ConvolutionShape& shape) const {
    const bool rounds = shape.dtype == DType::kFloat32 && Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    return (!rounds || shape.tf32) &&
           (shape.may_vary || !Has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)) &&
           !Has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
           !Has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) &&
           !Has(CUDNN_NUMERICAL_NOTE_FFT) && !Has(CUDNN_NUMERICAL_NOTE_WINOGRAD);
  }

  std::vector<cudnnBackendNumericalNote_t> numerical;
  std::vector<cudnnBackendBehaviorNote_t> behavior;
};

}  // namespace

std::string ConvolutionShape::ToString() const {
  return fmt::format(
      "result {} of {} x{} w{} y{} strides {} dilations {} pads {} tf32={:d} may_vary={:d} in {}",
      static_cast<int>(result), NameOf(dtype), x, w, y, strides, dilations, pads, tf32, may_vary,
      workspace_budget);
}

std::vector<DnnConvolution> DnnConvolution::Candidates(const DnnTarget& target,
                                                       const ConvolutionShape& shape, size_t most) {
  const DnnDescriptor graph = DescribeGraph(target, shape);
  std::vector<DnnConvolution> fitting;
  std::optional<DnnConvolution> smallest;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const DnnDescriptor& configuration : Suggestions(target, graph, mode)) {
      const Notes notes(configuration);
      // Compiling takes a second, which only a first choice is worth.
      const bool slow_to_make = notes.Has(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
      if (!notes.IsFaithful(shape) || (slow_to_make && !fitting.empty())) continue;
      DnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      if (!plan.Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration).TryFinalize()) continue;
      const DnnConvolution engine(target.handle, plan, notes.Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
      if (engine.WorkspaceBytes() <= shape.workspace_budget) fitting.push_back(engine);
      if (fitting.size() == most) break;
      if (!smallest || engine.WorkspaceBytes() < smallest->WorkspaceBytes()) smallest = engine;
    }
    if (!fitting.empty()) return fitting;
  }
  if (smallest) return {*smallest};
  throw InputError(
      "cuDNN has no suitable engine for a {} convolution of {} with {}; use more "
      "`microbatches` or another `precision`",
      NameOf(shape.dtype), partita::ToString(shape.x), partita::ToString(shape.w));
}

int64_t DnnConvolution::WorkspaceBytes() const {
  int64_t bytes = 0;
  plan_.Get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &bytes, 1);
  return bytes;
}

void DnnConvolution::Run(const void* x, const void* w, const void* y, void* workspace) const {
  const std::array pointers = {x, w, y};
  DnnDescriptor operands(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  operands
      .Set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
           static_cast<const void*>(pointers.data()), std::ssize(pointers))
      .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kIds.data(), std::ssize(kIds))
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
      .Finalize();
  Check(cudnnBackendExecute(handle_, plan_.get(), operands.get()), "convolving");
}

}  // namespace partita::cuda
