#pragma once

// How one ONNX node becomes primitive operators. Each file of this folder holds one family.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/onnx/onnx_model.h"
#include "frontend/passes/constants.h"
#include "frontend/passes/rewriter.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {

using Values = std::vector<Value>;

// What a name of the ONNX graph stands for: one tensor, a sequence of them, or nothing.
struct OnnxValue {
  Values tensors;
  bool is_sequence = false;
};

// What the lowerings of one model share.
struct LoweringState {
  GraphBuilder& builder;
  Rewriter& rewriter;
  const ModelOptions& options;
  ParameterValues fixed_values;
  int64_t dropout_nodes = 0;
  // For the limits: the nodes and iterations lowered so far, and what they have stored.
  int64_t steps = 0;
  int64_t constant_bytes = 0;
  // Of a converted folder: [batch, sequence], and AttentionOptions::document_starts.
  Shape tokens;
  Value document_starts;
};

// One node with its inputs. Throws InputError for whatever is missing or of the wrong kind.
class NodeContext {
 public:
  NodeContext(LoweringState& state, const OnnxNode& node, std::vector<OnnxValue> inputs)
      : state_(state), node_(node), inputs_(std::move(inputs)) {}

  LoweringState& state() const { return state_; }
  GraphBuilder& builder() const { return state_.builder; }
  const OnnxNode& node() const { return node_; }
  Value Settled(Value value) const { return state_.rewriter.Settled(value); }

  bool Has(int input) const;
  Value In(int input) const;
  Value InOrNone(int input) const { return Has(input) ? In(input) : Value(); }
  // The same, if it has at least `rank` dimensions.
  Value InOfRank(int input, int rank) const;
  Values Inputs() const;
  Values Sequence(int input) const;
  bool Wants(int output) const;

  // An input that must be known before the model runs.
  Array Known(int input) const;
  std::vector<int64_t> KnownInts(int input) const;
  int64_t KnownInt(int input) const;
  double KnownFloat(int input) const;
  // A list that newer opsets pass as an input, and older ones as an attribute. Empty if absent.
  std::vector<int64_t> IntsFrom(int input, std::string_view attribute) const;

  int64_t Int(std::string_view name, int64_t otherwise) const;
  double Float(std::string_view name, double otherwise) const;
  std::vector<int64_t> Ints(std::string_view name, std::vector<int64_t> otherwise) const;
  // One of `choices`, the first by default.
  std::string Choice(std::string_view name, const std::vector<std::string_view>& choices) const;
  int Axis(int64_t otherwise, int rank) const {
    return NormalizeAxis(Int("axis", otherwise), rank);
  }

  // Constants. A tensor with no elements is always one, and never reaches an operator.
  Value IntConstant(Shape shape, const std::vector<int64_t>& values) const;
  Value FloatConstant(Shape shape, const std::vector<double>& values) const;
  Value Empty(DType dtype, Shape shape) const;
  Value Filled(Shape shape, double value, DType dtype) const;
  // 0, 1, ... along `axis` of a tensor of `rank` dimensions.
  Value Iota(int64_t count, int axis = 0, int rank = 1) const;

 private:
  LoweringState& state_;
  const OnnxNode& node_;
  std::vector<OnnxValue> inputs_;
};

struct Lowering {
  std::function<Values(NodeContext&)> lower;
  int since = 7;  // The oldest definition that it follows, of those that opset 13 replaced.
  bool takes_empty = false;     // It sees to inputs without elements itself.
  bool makes_sequence = false;  // The values that it returns are one output.
};

using LoweringTable = std::map<std::string, Lowering, std::less<>>;

void AddAttentionLowerings(LoweringTable& table);
void AddConstantLowerings(LoweringTable& table);
void AddCuttingLowerings(LoweringTable& table);
void AddElementwiseLowerings(LoweringTable& table);
void AddIndexingLowerings(LoweringTable& table);
void AddLossLowerings(LoweringTable& table);
void AddNormLowerings(LoweringTable& table);
void AddOwnLowerings(LoweringTable& table);
void AddProductLowerings(LoweringTable& table);
void AddReductionLowerings(LoweringTable& table);
void AddResizeLowerings(LoweringTable& table);
void AddScanLowerings(LoweringTable& table);
void AddSequenceLowerings(LoweringTable& table);
void AddShapeLowerings(LoweringTable& table);
void AddWindowLowerings(LoweringTable& table);

// Helpers that several families use.

// Throws InputError if a table of `count` entries is too large to build.
void RequireTableSize(double count);
// Non-negative and distinct.
std::vector<int64_t> NormalizeAxes(std::vector<int64_t> axes, int rank);
// The extents of `x` from axis `begin` up to `end`.
Shape DimsOf(Value x, int begin, int end);
Shape Joined(Shape a, const Shape& b);
Shape WithExtent(Shape shape, int axis, int64_t extent);
// A vector, shaped to broadcast along `axis` of a tensor of `rank` dimensions.
Value AlongAxis(Value vector, int axis, int rank);
// Concat, of parts that may be empty.
Value Join(const NodeContext& node, const Values& parts, int axis);
// Split, into parts that may be empty.
Values Cut(const NodeContext& node, Value x, int axis, const std::vector<int64_t>& sizes);

}  // namespace partita::frontend
