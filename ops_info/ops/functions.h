#pragma once

// The graph builder's vocabulary. Each function adds one operator or a few. Negative axes count
// from the end, binary operators broadcast as NumPy's do, and bad shapes throw InputError.

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops_info/builder.h"

namespace partita {

// Elementwise. `op` is a name from ops_info/ops/scalar_functions.h.
Value Unary(std::string_view op, Value x);
Value Binary(std::string_view op, Value a, Value b);
Value Where(Value condition, Value if_true, Value if_false);
Value Cast(Value x, DType dtype);  // `x` itself if it has that type.
Value StopGradient(Value x);
// A scalar constant of `like`'s type, in its graph.
Value ScalarLike(Value like, double value);
// `value` broadcast to `shape`, without storing it whole.
Value Full(GraphBuilder& builder, Shape shape, double value, DType dtype);
// The int64 constant 0, 1, ..., count - 1.
Value Iota(GraphBuilder& builder, int64_t count);

Value operator-(Value x);
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator/(Value a, Value b);
Value operator+(Value a, double b);
Value operator-(Value a, double b);
Value operator*(Value a, double b);
Value operator/(Value a, double b);

// Shapes. Each returns `x` itself where it would change nothing.
Value Reshape(Value x, Shape shape);
Value Transpose(Value x, std::vector<int64_t> permutation);
Value Expand(Value x, Shape shape);
// `count` elements along `axis`, from `start` in steps of `step`, which may be negative.
Value Slice(Value x, int axis, int64_t start, int64_t count, int64_t step = 1);
// Slice's adjoint: spreads `x` over an axis of `extent` zeros.
Value Unslice(Value x, int axis, int64_t start, int64_t extent, int64_t step = 1);
Value Concat(const std::vector<Value>& parts, int axis);
std::vector<Value> Split(Value x, int axis, const std::vector<int64_t>& sizes);

// Products. MatMul is NumPy's; Einsum takes an explicit equation in letters, without "...".
Value MatMul(Value a, Value b);
Value Einsum(std::string_view equation, const std::vector<Value>& operands);

// Reductions. No axes means no reduction.
Value ReduceSum(Value x, std::vector<int64_t> axes, bool keep_dims = false);
Value ReduceMean(Value x, std::vector<int64_t> axes, bool keep_dims = false);
Value ReduceMax(Value x, std::vector<int64_t> axes, bool keep_dims = false);
Value ReduceMin(Value x, std::vector<int64_t> axes, bool keep_dims = false);
// A sum in the accumulator type, keeping its dimensions. Mixed precision does not widen `x` first.
Value WideSum(Value x, std::vector<int64_t> axes);
// Sums `x` down to a shape that broadcasts to its own.
Value SumToShape(Value x, const Shape& shape);
Value CumSum(Value x, int axis, bool exclusive = false, bool reverse = false);
// The indices of the `k` largest or smallest values along `axis`, best first. Ties go to the
// lower index.
Value TopIndices(Value x, int axis, int64_t k, bool largest = true);

// Indexing, as ONNX defines it. `reduction` is "none", "add", "mul", "max" or "min".
Value Gather(Value data, Value indices, int axis);
Value GatherElements(Value data, Value indices, int axis);
Value ScatterElements(Value data, Value indices, Value updates, int axis,
                      std::string_view reduction = "none");

Value Softmax(Value x, int axis);
Value LogSoftmax(Value x, int axis);

// Both normalise the last axis. `scale` and `bias` are vectors; `bias` may be empty.
Value LayerNorm(Value x, Value scale, Value bias, double epsilon);
Value RmsNorm(Value x, Value scale, double epsilon);

// Channels lie along axis 1.
struct BatchStatistics {
  Value mean;
  Value variance;
};
// The mean and the biased variance over all axes but the channels', across the global batch.
BatchStatistics StatisticsOfBatch(Value x);
// With `from_batch`, `statistics` must be StatisticsOfBatch(x), and the gradient allows for that.
Value BatchNorm(Value x, Value scale, Value bias, const BatchStatistics& statistics, double epsilon,
                bool from_batch);

// One entry for each of the one to three spatial axes, which follow batch and channels.
struct Window {
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  std::vector<int64_t> pads_before;
  std::vector<int64_t> pads_after;
};
// `weight` is [outputs, inputs / groups, kernel...]; the shapes give the number of groups.
Value Conv(Value x, Value weight, const Window& window);
// `weight` is [inputs, outputs / groups, kernel...].
Value ConvTranspose(Value x, Value weight, const Window& window, int64_t groups,
                    const Shape& output_spatial);
// Padding takes no part in either: it is never the maximum, and it counts as zero in the sum.
Value MaxPool(Value x, const Shape& kernel, const Window& window);
Value SumPool(Value x, const Shape& kernel, const Window& window);

// Zeroes a share `rate` of the elements and scales the rest. `stream` tells this operator's
// random numbers from those of every other in the graph.
Value Dropout(Value x, double rate, int64_t stream);

struct AttentionOptions {
  double scale = 1;
  bool causal = false;  // Query i sees the keys up to i.
  Value bias;  // Empty, or added to the scores: broadcasts to [batch, heads, queries, keys].
  double dropout = 0;
  int64_t dropout_stream = 0;
  // The next two need `causal`. With a window, query i sees no key below i - window + 1.
  int64_t window = 0;
  // Empty, or int64 [batch, queries]: the place in its row at which each query's document starts.
  // It sees no key before that. They never fall along a row, nor lie past the query itself.
  Value document_starts;
  double cap = 0;  // If not 0, a scaled score s becomes cap * tanh(s / cap), before the bias.
  // Empty, or [heads]: the score of one more key, which every query sees and whose value is 0.
  Value sinks;
};
// Operands and result are [batch, sequence, heads, width]. Keys and values may have fewer heads,
// each serving a run of query heads. A query that sees no key gives zeros.
Value Attention(Value query, Value key, Value value, const AttentionOptions& options);
// The same result from MatMul, Softmax and the like, storing the scores.
Value UnfusedAttention(Value query, Value key, Value value, const AttentionOptions& options);
// The options that an Attention with these attributes and inputs was made from.
AttentionOptions AttentionOptionsOf(const Attributes& attributes, const std::vector<Value>& inputs);

// x * cosine + rotate_half(x) * sine, where rotate_half turns the last axis's halves (a, b) into
// (-b, a). The tables have x's rank and last extent, and broadcast along the other axes.
Value Rotary(Value x, Value cosine, Value sine);

// The loss of each row of `logits`, whose classes lie along the last axis, in the accumulator
// type; 0 where the label is `ignored`. The classes may be split without gathering them.
inline constexpr int64_t kIgnoredLabel = -100;
Value CrossEntropy(Value logits, Value labels, double smoothing = 0,
                   int64_t ignored = kIgnoredLabel);

}  // namespace partita
