#include "runtime/cuda/dnn_convolution.h"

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
// Engines that transform whole tensors can ask for gigabytes.
constexpr int64_t kModestWorkspaceBytes = 256 << 20;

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

DnnDescriptor DescribeTensor(int64_t id, DType dtype, const Shape& shape) {
  return DnnDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, TypeOf(dtype))
      .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .Set(CUDNN_ATTR_TENSOR_STRIDES, RowMajorStrides(shape))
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

// Best first.
std::vector<DnnDescriptor> Suggestions(const DnnDescriptor& graph, cudnnBackendHeurMode_t mode) {
  DnnDescriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (!heuristic.TryFinalize()) return {};
  const int64_t count =
      heuristic.Get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, nullptr, 0);
  return heuristic.GetDescriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                                  count);
}

bool IsFaithful(const DnnDescriptor& configuration, DType dtype) {
  const DnnDescriptor engine =
      configuration.GetDescriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
          .at(0);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(engine.Get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes.data(),
                          std::ssize(notes)));
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    // Tensor cores take float32 as TF32.
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && dtype == DType::kFloat32);
  });
}

int64_t WorkspaceOf(const DnnDescriptor& plan) {
  int64_t bytes = 0;
  plan.Get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &bytes, 1);
  return bytes;
}

// The best plan with a modest workspace, or else the one with the smallest.
DnnDescriptor ChoosePlan(cudnnHandle_t handle, const ConvolutionShape& shape) {
  const DnnDescriptor operation = DescribeOperation(shape);
  const DnnDescriptor graph = DnnDescriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                                  .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
                                  .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
                                  .Finalize();
  std::optional<DnnDescriptor> smallest;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const DnnDescriptor& configuration : Suggestions(graph, mode)) {
      if (!IsFaithful(configuration, shape.dtype)) continue;
      DnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
          .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle);
      if (!plan.TryFinalize()) continue;
      if (WorkspaceOf(plan) <= kModestWorkspaceBytes) return plan;
      if (!smallest || WorkspaceOf(plan) < WorkspaceOf(*smallest)) smallest = plan;
    }
  }
  if (smallest) return *smallest;
  throw InputError(
      "cuDNN has no deterministic engine for a {} convolution of {} with {}; use more "
      "--microbatches or another --precision",
      NameOf(shape.dtype), ToString(shape.x), ToString(shape.w));
}

}  // namespace

DnnConvolution::DnnConvolution(cudnnHandle_t handle, const ConvolutionShape& shape)
    : handle_(handle), plan_(ChoosePlan(handle, shape)) {}

int64_t DnnConvolution::WorkspaceBytes() const { return WorkspaceOf(plan_); }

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
