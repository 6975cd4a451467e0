#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/layout.h"
#include "ops_info/step/loss.h"
#include "ops_info/step/operator_kind.h"
#include "ops_info/step/optimizers/registry.h"

namespace partita {

struct UpdateKind;

using OperatorId = int32_t;  // An index into StepGraph::operators.

// A node that does work. Its operands are never transparent views, but the tensors behind them.
struct Operator {
  std::string name;
  int kind = 0;
  int block = 0;           // Blocks are the units of recomputation, in order.
  bool quadratic = false;  // Its output grows with the square of a factor.
  std::vector<TensorId> inputs;
  std::vector<TensorId> outputs;
};

// How the step uses a tensor.
struct TensorUse {
  struct Operand {
    OperatorId op = kNone;
    int index = 0;
  };

  Operand producer;
  std::vector<Operand> readers;
  bool has_gradient = false;
  int update = kNone;  // Of a parameter that trains: an index into StepGraph::update_kinds.
};

// One step of training or evaluation as the planner and the lowering see it: the operators of the
// model and its loss in order, each with its gradient.
struct StepGraph : LossGraph {
  bool training = true;
  int64_t batch = 1;
  std::vector<Operator> operators;
  std::vector<std::shared_ptr<const OperatorKind>> kinds;
  // These three are indexed by tensor.
  std::vector<FactoredType> types;
  std::vector<TensorId> root;  // The tensor that it is a transparent view of, or itself.
  std::vector<TensorUse> uses;
  // Empty if micro-batches leave the result as it is; otherwise the node that forbids them.
  std::string row_coupling;
  std::vector<std::shared_ptr<const UpdateKind>> update_kinds;
  // The parameters whose updates have a whole part, dearest first.
  std::vector<TensorId> updated_whole;
  bool fp8 = false;  // As in StepOptions.

  const UpdateKind& UpdateOf(TensorId t) const { return *update_kinds[uses[t].update]; }
  const OperatorKind& KindOf(OperatorId op) const { return *kinds[operators[op].kind]; }
  const Tensor& tensor(TensorId t) const { return graph.tensors[t]; }
  bool IsParameter(TensorId t) const { return tensor(t).kind == TensorKind::kParameter; }
  // 0 unless the first input is a sequence of ids.
  int64_t TokensInRow() const;
  // Data and constants: any rank can have any part of them, at no cost.
  bool IsFree(TensorId t) const { return uses[t].producer.op == kNone && !IsParameter(t); }
};

struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::kAdamW;
  bool has_momentum = false;
  std::function<bool(const std::string& parameter)> decays = [](const auto&) { return true; };
};

// For a model with routers.
struct BalanceOptions {
  bool has_loss = false;
  bool has_padding = false;  // Rows may hold some.
};

struct StepOptions {
  LossOptions loss;
  DType precision = DType::kFloat32;
  bool training = true;
  bool keep_outputs = false;
  OptimizerOptions optimizer;
  BalanceOptions balance;
  bool fp8 = false;  // With bf16: the blocks' products take their factors in FP8.
};

// Adds the loss to a float32 model, finds the factors, differentiates in reverse, and writes the
// parameters' updates.
StepGraph MakeStepGraph(const Graph& model, const StepOptions& options);

// The operators with their factored types, the gradient of each kind, and each kind of update.
std::string ToString(const StepGraph& step);

}  // namespace partita
