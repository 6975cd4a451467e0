#include "runtime/cuda/kernel_table.h"

#include <map>

#include "graph/error.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cuda/attention.h"
#include "runtime/cuda/convolution.h"
#include "runtime/cuda/experts/router.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/batch_norm.h"
#include "runtime/cuda/kernels/elementwise.h"
#include "runtime/cuda/kernels/exchange.h"
#include "runtime/cuda/kernels/indexing.h"
#include "runtime/cuda/kernels/labelled_rows.h"
#include "runtime/cuda/kernels/normalization.h"
#include "runtime/cuda/kernels/optimizer.h"
#include "runtime/cuda/kernels/pooling.h"
#include "runtime/cuda/kernels/reduction.h"
#include "runtime/cuda/kernels/rotary.h"
#include "runtime/cuda/kernels/softmax.h"
#include "runtime/cuda/matmul.h"
#include "runtime/cuda/scans/launchers.h"

namespace partita::cuda {
namespace {

int64_t CountOf(const Call& call) { return NumElements(call.outputs[0].shape); }

AxisView AxisOf(const Call& call) {
  return ViewAlong(call.inputs[0].shape, call.attributes.Int("axis"));
}

Broadcast BroadcastOf(const Call& call) {
  const Shape& shape = call.outputs[0].shape;
  Broadcast broadcast = {.count = NumElements(shape)};
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    broadcast.inputs[i] = MakeIndexer(shape, BroadcastStrides(call.inputs[i].shape, shape));
  }
  return broadcast;
}

Prepared Elementwise(Device&, const Call& call) {
  return {Bind(LaunchScalarOp, BroadcastOf(call), *ScalarOpNamed(call.op))};
}

Prepared AddInto(Device&, const Call& call) {
  return {Bind(LaunchScalarOp, BroadcastOf(call), ScalarOp::kAdd)};
}

Prepared Where(Device&, const Call& call) { return {Bind(LaunchWhere, BroadcastOf(call))}; }

Prepared Cast(Device&, const Call& call) { return {Bind(LaunchCast, CountOf(call))}; }

Prepared Dropout(Device&, const Call& call) {
  const DropoutMask mask =
      MaskOf(call.input_shards[0], call.attributes.Float("rate"), call.attributes.Int("stream"));
  return {Bind(LaunchDropout, CountOf(call), mask)};
}

Prepared Rotary(Device&, const Call& call) {
  return {Bind(LaunchRotary, BroadcastOf(call), call.inputs[0].shape.back(),
               call.attributes.Flag("adjoint"))};
}

Prepared RotaryAt(Device&, const Call& call) {
  const Shape& x = call.inputs[0].shape;
  const TokenRotation rotation = {
      .tokens = x[0] * x[1],
      .positions = NumElements(call.inputs[1].shape),
      .heads = x[2],
      .width = x[3],
      .amplitude = static_cast<float>(call.attributes.Float("amplitude")),
      .adjoint = call.attributes.Flag("adjoint")};
  return {Bind(LaunchRotaryAt, rotation)};
}

template <Reduction kReduction>
Prepared Reduce(Device&, const Call& call) {
  const AxesReduction axes = ReductionOver(call.inputs[0].shape, call.attributes.Ints("axes"));
  return {Bind(LaunchReduce, axes, kReduction), axes.grid.WorkspaceBytes()};
}

Prepared ExpertLoad(Device&, const Call& call) {
  const int64_t experts = call.outputs[0].shape.back();
  const int64_t counts = NumElements(call.outputs[0].shape);
  const int64_t in_line = NumElements(call.inputs[0].shape) / (counts / experts);
  const auto grid = ReductionGrid::For(counts, in_line, /*adjacent=*/false);
  return {Bind(LaunchExpertLoad, grid, experts), grid.WorkspaceBytes()};
}

Prepared CumSum(Device&, const Call& call) {
  return {Bind(LaunchCumSum, AxisOf(call), call.attributes.Flag("exclusive"),
               call.attributes.Flag("reverse"))};
}

Prepared TopIndices(Device&, const Call& call) {
  const int64_t k = call.outputs[0].shape[call.attributes.Int("axis")];
  return {Bind(LaunchTopIndices, AxisOf(call), k, call.attributes.Flag("largest"))};
}

Prepared LabelledRows(Device&, const Call& call) {
  return {Bind(LaunchLabelledRows, call.inputs[0].shape[0], call.outputs[0].shape[0],
               call.attributes.Int("ignored"))};
}

Prepared Gather(Device&, const Call& call) {
  return {Bind(LaunchGather, GatherShapeOf(call, call.input_shards[0]))};
}

Prepared GatherGrad(Device&, const Call& call) {
  const GatherShape shape = GatherShapeOf(call, call.output_shards[0]);
  return {Bind(LaunchGatherGrad, shape), ScatterWorkspaceBytes(shape.indices)};
}

Prepared RouteTokens(Device&, const Call& call) {
  const Shape& ids = call.inputs[0].shape;
  return {Bind(LaunchRouteTokens, RouteShape{ids[0], ids[1], call.inputs[1].shape[0],
                                             call.attributes.Int("members"), CountOf(call)})};
}

Prepared GatherSum(Device&, const Call& call) {
  const Shape &rows = call.inputs[0].shape, &places = call.inputs[1].shape;
  return {Bind(LaunchGatherSum, GatherSumShape{rows[0], rows[1], places[0], places[1]})};
}

ElementsShape ElementsShapeOf(const Call& call) {
  Shape strides = RowMajorStrides(call.inputs[0].shape);
  strides[call.attributes.Int("axis")] = 0;
  const Shape& indices = call.inputs[1].shape;
  return {AxisOf(call), NumElements(indices), MakeIndexer(indices, strides)};
}

Prepared GatherElements(Device&, const Call& call) {
  return {Bind(LaunchGatherElements, ElementsShapeOf(call))};
}

Prepared ScatterElements(Device&, const Call& call) {
  const std::map<std::string_view, ScatterMode> modes = {
      {"none", ScatterMode::kReplace}, {"add", ScatterMode::kAdd}, {"mul", ScatterMode::kMul},
      {"max", ScatterMode::kMax},      {"min", ScatterMode::kMin},
  };
  const ElementsShape shape = ElementsShapeOf(call);
  return {Bind(LaunchScatterElements, shape, modes.at(call.attributes.String("reduction"))),
          ScatterWorkspaceBytes(shape.indices)};
}

template <auto kLaunch>
Prepared Softmax(Device&, const Call& call) {
  return {Bind(kLaunch, AxisOf(call))};
}

template <auto kLaunch>
Prepared CrossEntropy(Device&, const Call& call) {
  return {Bind(kLaunch, CrossEntropyShapeOf(call))};
}

LayerNormShape LayerNormShapeOf(const Call& call) {
  const int64_t width = call.inputs[0].shape.back();
  return {CountOf(call) / width, width, static_cast<float>(call.attributes.Float("epsilon")),
          call.attributes.Flag("rms")};
}

Prepared LayerNorm(Device&, const Call& call) {
  return {Bind(LaunchLayerNorm, LayerNormShapeOf(call))};
}

Prepared LayerNormGrad(Device&, const Call& call) {
  const LayerNormShape shape = LayerNormShapeOf(call);
  return {Bind(LaunchLayerNormGrad, shape), shape.GradWorkspaceBytes()};
}

ChannelsShape ChannelsOf(const Call& call) {
  const Shape& x = call.inputs[0].shape;
  return {NumElements(x) / x.back(), x.back()};
}

template <auto kLaunch>
Prepared ChannelSum(Device&, const Call& call) {
  const ChannelsShape shape = ChannelsOf(call);
  return {Bind(kLaunch, shape), ChannelSumsWorkspaceBytes(shape, call.inputs[0].dtype)};
}

Prepared BatchNorm(Device&, const Call& call) {
  return {Bind(LaunchBatchNorm, ChannelsOf(call), call.attributes.Float("epsilon"))};
}

Prepared BatchNormGrad(Device&, const Call& call) {
  return {Bind(LaunchBatchNormGrad, ChannelsOf(call))};
}

PoolShape PoolShapeOf(const Attributes& attributes, const Shape& x, const Shape& y) {
  PoolShape shape = {.batch = x[0], .channels = x.back()};
  const size_t spatial = x.size() - 2;
  for (size_t d = 0; d < spatial; ++d) {
    const auto along = [&](const char* name) -> int { return attributes.Ints(name)[d]; };
    shape.dims[3 - spatial + d] = {.input = static_cast<int>(x[1 + d]),
                                   .output = static_cast<int>(y[1 + d]),
                                   .kernel = along("kernel"),
                                   .stride = along("strides"),
                                   .dilation = along("dilations"),
                                   .pad = along("pads_before")};
  }
  return shape;
}

template <auto kLaunch>
Prepared Pool(Device&, const Call& call) {
  return {Bind(kLaunch, PoolShapeOf(call.attributes, call.inputs[0].shape, call.outputs[0].shape))};
}

template <auto kLaunch>
Prepared PoolGrad(Device&, const Call& call) {
  const PoolShape shape = PoolShapeOf(call.attributes, call.outputs[0].shape, call.inputs[0].shape);
  const bool finds_maxima = call.op == "MaxPoolGrad";
  return {Bind(kLaunch, shape),
          finds_maxima ? MaxPoolGradWorkspaceBytes(shape, call.inputs[0].dtype) : 0};
}

Prepared AddSquares(Device&, const Call& call) {
  const auto grid = ReductionGrid::For(1, NumElements(call.inputs[1].shape), /*adjacent=*/true);
  return {Bind(LaunchAddSquares, grid), grid.WorkspaceBytes()};
}

Prepared SgdUpdate(Device&, const Call& call) {
  return {Bind(LaunchSgdUpdate, CountOf(call), call.attributes.Flag("decay"),
               call.attributes.Flag("has_velocity")),
          kUpdateWorkspaceBytes};
}

Prepared AdamWUpdate(Device&, const Call& call) {
  return {Bind(LaunchAdamWUpdate, CountOf(call), call.attributes.Flag("decay")),
          kUpdateWorkspaceBytes};
}

template <bool kBackward>
Prepared CausalConv(Device&, const Call& call) {
  const CausalConvDescription sizes(call, kBackward);
  return {Bind(LaunchCausalConv, sizes), CausalConvGpuLayout(sizes).bytes};
}

template <bool kBackward>
Prepared LinearAttention(Device&, const Call& call) {
  const LinearAttentionDescription sizes(call, kBackward);
  return {Bind(LaunchLinearAttention, sizes), LinearAttentionGpuLayout(sizes).bytes};
}

template <bool kBackward>
Prepared SelectiveScan(Device&, const Call& call) {
  const SelectiveScanDescription sizes(call, kBackward);
  return {Bind(LaunchSelectiveScan, sizes), SelectiveScanGpuLayout(sizes).bytes};
}

struct Entry {
  Prepared (*prepare)(Device&, const Call&);
  bool serves_float64 = false;  // In its first input.
};

const Entry* Find(std::string_view op) {
  static const Entry kElementwise = {Elementwise, true};
  static const std::map<std::string_view, Entry> kEntries = {
      {"AdamWUpdate", {AdamWUpdate}},
      {"AddInto", {AddInto, true}},
      {"AddSquares", {AddSquares, true}},
      {"Attention", {PrepareAttention}},
      {"AttentionGrad", {PrepareAttention}},
      {"AttentionPacked", {PrepareAttention}},
      {"AttentionPackedGrad", {PrepareAttention}},
      {"BatchMoments", {ChannelSum<LaunchBatchMoments>}},
      {"BatchNorm", {BatchNorm}},
      {"BatchNormGrad", {BatchNormGrad}},
      {"BatchNormSums", {ChannelSum<LaunchBatchNormSums>}},
      {"Cast", {Cast, true}},
      {"CausalConv", {CausalConv<false>}},
      {"CausalConvGrad", {CausalConv<true>}},
      {"Conv", {PrepareConvolution}},
      {"ConvGradInput", {PrepareConvolution}},
      {"ConvGradWeight", {PrepareConvolution}},
      {"CrossEntropyGrad", {CrossEntropy<LaunchCrossEntropyGrad>}},
      {"CrossEntropySums", {CrossEntropy<LaunchCrossEntropySums>}},
      {"CumSum", {CumSum, true}},
      {"Dropout", {Dropout}},
      {"ExpertLoad", {ExpertLoad}},
      {"FusedMatMul", {PrepareMatMul}},
      {"Gather", {Gather, true}},
      {"GatherElements", {GatherElements, true}},
      {"GatherGrad", {GatherGrad, true}},
      {"GatherSum", {GatherSum}},
      {"LabelledRows", {LabelledRows}},
      {"LayerNorm", {LayerNorm}},
      {"LayerNormGrad", {LayerNormGrad}},
      {"LinearAttention", {LinearAttention<false>}},
      {"LinearAttentionGrad", {LinearAttention<true>}},
      {"MatMul", {PrepareMatMul}},
      {"MaxPool", {Pool<LaunchMaxPool>}},
      {"MaxPoolGrad", {PoolGrad<LaunchMaxPoolGrad>}},
      {"ReduceMax", {Reduce<Reduction::kMax>, true}},
      {"ReduceMin", {Reduce<Reduction::kMin>, true}},
      {"ReduceSum", {Reduce<Reduction::kSum>, true}},
      {"Rotary", {Rotary}},
      {"RotaryAt", {RotaryAt}},
      {"RouteTokens", {RouteTokens}},
      {"ScatterElements", {ScatterElements, true}},
      {"SelectiveScan", {SelectiveScan<false>}},
      {"SelectiveScanGrad", {SelectiveScan<true>}},
      {"SgdUpdate", {SgdUpdate}},
      {"Softmax", {Softmax<LaunchSoftmax>}},
      {"SoftmaxGrad", {Softmax<LaunchSoftmaxGrad>}},
      {"SquaredDeviation", {ChannelSum<LaunchSquaredDeviation>}},
      {"SumPool", {Pool<LaunchSumPool>}},
      {"SumPoolGrad", {PoolGrad<LaunchSumPoolGrad>}},
      {"TopIndices", {TopIndices, true}},
      {"Where", {Where, true}},
  };
  if (ScalarOpNamed(op)) return &kElementwise;
  const auto found = kEntries.find(op);
  return found == kEntries.end() ? nullptr : &found->second;
}

}  // namespace

bool HasKernel(std::string_view op) { return Find(op) != nullptr; }

Prepared PrepareCall(Device& device, const Call& call) {
  const Entry* entry = Find(call.op);
  if (entry == nullptr) throw InputError("CUDA has no kernel for {}; pass `device=cpu`", call.op);
  if (call.inputs[0].dtype == DType::kFloat64 && !entry->serves_float64) {
    throw InputError("CUDA has no float64 kernel for {}; pass `device=cpu`", call.op);
  }
  return entry->prepare(device, call);
}

}  // namespace partita::cuda
