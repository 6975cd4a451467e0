#include "runtime/cuda/tuned.h"

#include <algorithm>
#include <climits>
#include <map>
#include <span>

#include "ops_info/fused/parts.h"
#include "runtime/cuda/experts/router.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/column_sums.h"
#include "runtime/cuda/kernels/cross_entropy.h"
#include "runtime/cuda/kernels/elementwise.h"
#include "runtime/cuda/kernels/embedding.h"
#include "runtime/cuda/kernels/layer_norm.h"
#include "runtime/cuda/kernels/many_vectors.h"
#include "runtime/cuda/kernels/optimizer.h"
#include "runtime/cuda/kernels/split_cross_entropy.h"

namespace partita::cuda {
namespace {

using Tuned = std::optional<Prepared>;

static_assert(ChunkedVectors::kMost >= kMostFusedTensors);

bool IsNarrowFloat(const TensorType& type) { return AccumulatorOf(type.dtype) == DType::kFloat32; }

template <bool kAdds, bool kGradient>
Tuned HeldNorm(const Call& call, int multiprocessors) {
  const TensorType& x = call.inputs[0];
  if (!IsNarrowFloat(x)) return std::nullopt;
  const int64_t width = x.shape.back();
  std::optional<HeldRows> rows =
      HeldRows::For(NumElements(x.shape) / width, width, x.dtype, multiprocessors);
  if (!rows) return std::nullopt;
  rows->epsilon = call.attributes.Float("epsilon");
  rows->rms = call.attributes.Flag("rms");
  rows->adds = kAdds;
  if (!kGradient) return Prepared{Bind(LaunchHeldLayerNorm, *rows)};
  return Prepared{Bind(LaunchHeldLayerNormGrad, *rows), rows->GradWorkspaceBytes()};
}

Tuned CrossEntropyAndGradient(const Call& call, int multiprocessors) {
  const Shape& logits = call.inputs[0].shape;
  if (logits.back() > INT_MAX / 2) return std::nullopt;
  const double smoothing = call.attributes.Float("smoothing");
  const int classes = call.attributes.Int("classes");
  const LogitRows rows = {.rows = NumElements(logits) / logits.back(),
                          .pitch = static_cast<int>(logits.back()),
                          .classes = classes,
                          .label_weight = static_cast<float>(1 - smoothing),
                          .base_weight = static_cast<float>(smoothing / classes)};
  return Prepared{Bind(LaunchFusedCrossEntropy, rows, multiprocessors)};
}

// Shorter rows would leave most of a block idle, and a few very long ones most of the GPU.
bool SuitsABlockForEachRow(const TensorType& x, int multiprocessors) {
  constexpr int64_t kShortest = 1024;
  constexpr int64_t kLongestOfFew = 1 << 18;
  if (!IsNarrowFloat(x) || x.shape.empty()) return false;
  const int64_t width = x.shape.back();
  const bool many = NumElements(x.shape) / width >= multiprocessors;
  return width >= kShortest && width <= (many ? INT_MAX / 2 : kLongestOfFew);
}

Tuned MaximaOfRows(const Call& call, int multiprocessors) {
  const TensorType& x = call.inputs[0];
  if (call.attributes.Ints("axes") != Shape{std::ssize(x.shape) - 1} ||
      !SuitsABlockForEachRow(x, multiprocessors)) {
    return std::nullopt;
  }
  const int width = x.shape.back();
  return Prepared{Bind(LaunchRowMaxima, NumElements(x.shape) / width, width)};
}

template <auto kLaunch>
Tuned SplitCrossEntropy(const Call& call, int multiprocessors) {
  if (!SuitsABlockForEachRow(call.inputs[0], multiprocessors)) return std::nullopt;
  return Prepared{Bind(kLaunch, CrossEntropyShapeOf(call))};
}

template <bool kInto>
Tuned EmbeddingGrad(const Call& call, int) {
  const TensorType& dy = call.inputs[kInto ? 1 : 0];
  const GatherShape shape = GatherShapeOf(call, call.output_shards[0]);
  if (!IsNarrowFloat(dy) || shape.data.outer != 1 || shape.data.inner % FullPackSize(dy.dtype) != 0)
    return std::nullopt;
  return Prepared{Bind(LaunchEmbeddingGrad, shape, kInto), EmbeddingGradWorkspaceBytes(shape)};
}

Tuned AddToChosen(const Call& call, int) {
  const Shape& data = call.inputs[0].shape;
  const Shape& indices = call.inputs[1].shape;
  if (!IsNarrowFloat(call.inputs[0]) || call.attributes.String("reduction") != "add" ||
      call.attributes.Int("axis") != std::ssize(data) - 1 ||
      !std::equal(data.begin(), data.end() - 1, indices.begin()) || NumElements(data) > INT_MAX ||
      indices.back() > ChosenElements::kMostChoices) {
    return std::nullopt;
  }
  const ChosenElements shape = {NumElements(std::span(data).first(data.size() - 1)),
                                static_cast<int>(data.back()), static_cast<int>(indices.back())};
  return Prepared{Bind(LaunchAddToChosen, shape)};
}

Tuned SumOfColumns(const Call& call, int multiprocessors) {
  const TensorType& x = call.inputs[0];
  const std::vector<int64_t>& axes = call.attributes.Ints("axes");
  if (!IsNarrowFloat(x) || axes.empty()) return std::nullopt;
  AxisView view = {.outer = NumElements(std::span(x.shape).first(axes.front())),
                   .inner = NumElements(std::span(x.shape).subspan(axes.back() + 1))};
  view.extent = NumElements(x.shape) / view.lines();
  const bool axes_adjoin = view.lines() == NumElements(call.outputs[0].shape);
  if (!axes_adjoin || view.inner % FullPackSize(x.dtype) != 0) return std::nullopt;
  const ColumnSums sums = ColumnSums::For(view, x.dtype, multiprocessors);
  return Prepared{Bind(LaunchColumnSums, sums), sums.WorkspaceBytes()};
}

Tuned ConvertFloats(const Call& call, int) {
  if (!std::ranges::all_of(call.inputs, IsNarrowFloat) || !IsNarrowFloat(call.outputs[0]))
    return std::nullopt;
  return Prepared{Bind(LaunchConvertFloats, NumElements(call.outputs[0].shape))};
}

Tuned Squares(const Call& call, int multiprocessors) {
  constexpr int64_t kBlocksOnEach = 8;
  if (!IsNarrowFloat(call.inputs[1])) return std::nullopt;
  ChunkedVectors vectors;
  for (const TensorType& x : std::span(call.inputs).subspan(1)) vectors.Add(x.shape[0]);
  const int64_t blocks = std::min(vectors.chunks, kBlocksOnEach * multiprocessors);
  return Prepared{Bind(LaunchFusedSquares, vectors, blocks), blocks * int64_t{sizeof(double)}};
}

Tuned Update(const Call& call, int) {
  const UpdateOperands operands(call.attributes);
  ChunkedVectors vectors;
  for (int p = 0; p < operands.Parameters(call.inputs.size()); ++p)
    vectors.Add(call.inputs[operands.FirstInput(p)].shape[0]);
  const UpdateRule rule = {operands.state, call.attributes.Flag("decay"),
                           operands.copy.has_value()};
  return Prepared{Bind(LaunchFusedUpdate, vectors, rule), kUpdateWorkspaceBytes};
}

}  // namespace

std::optional<Prepared> PrepareTuned(const Device& device, const Call& call) {
  static const std::map<std::string_view, Tuned (*)(const Call&, int)> kTuned = {
      {"AddInto", ConvertFloats},
      {"AddLayerNorm", HeldNorm<true, false>},
      {"AddLayerNormGrad", HeldNorm<true, true>},
      {"AddSquares", Squares},
      {"Cast", ConvertFloats},
      {"CrossEntropyGrad", SplitCrossEntropy<LaunchSplitCrossEntropyGrad>},
      {"CrossEntropySums", SplitCrossEntropy<LaunchSplitCrossEntropySums>},
      {"FusedCrossEntropy", CrossEntropyAndGradient},
      {"FusedSquares", Squares},
      {"FusedUpdate", Update},
      {"GatherGrad", EmbeddingGrad<false>},
      {"GatherGradInto", EmbeddingGrad<true>},
      {"LayerNorm", HeldNorm<false, false>},
      {"LayerNormGrad", HeldNorm<false, true>},
      {"ReduceMax", MaximaOfRows},
      {"ReduceSum", SumOfColumns},
      {"ScatterElements", AddToChosen},
  };
  const auto found = kTuned.find(call.op);
  return found == kTuned.end() ? std::nullopt : found->second(call, device.multiprocessors());
}

}  // namespace partita::cuda
