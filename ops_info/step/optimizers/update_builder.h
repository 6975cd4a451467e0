#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops_info/builder.h"
#include "ops_info/ops/optimizer_math.h"
#include "ops_info/step/optimizers/registry.h"

namespace partita {

// One parameter's update. The graph's parameters are the master weight and then its state, and
// Graph::updates gives their new values.
struct UpdateGraph {
  Graph graph;
  TensorId gradient = kNone;  // As it was summed: neither averaged, unscaled nor clipped.
  TensorId settings = kNone;  // See ops_info/ops/optimizer_math.h.
  TensorId totals = kNone;
  std::vector<TensorId> marked_whole;
  bool runs_kernel = false;  // See UpdateBuilder::RunKernel.
  int stack_rank = 0;        // See UpdateBuilder::SetStackRank.
};

// What an optimizer writes its update with, beside ops_info/ops/functions.h. All values that it
// gives have the master weight's type.
class UpdateBuilder {
 public:
  UpdateBuilder(const TensorType& weight, DType precision, const ParameterGroup& group);

  // The type of the run's products.
  DType precision() const { return precision_; }
  const ParameterGroup& group() const { return group_; }

  Value weight() const { return updated_[0]; }
  // Adds a tensor of the weight's shape, which starts at zero and lasts from step to step.
  Value State(std::string name);
  // Of the mean loss, and clipped.
  Value Gradient();
  // A scalar. The weight decay is 0 for a group that does not decay.
  Value Setting(OptimizerSetting setting);

  // Operators that are not elementwise run on one rank, which holds their operands whole. This
  // adds `x` to what it holds, and so chooses which tensors travel there and back.
  Value Whole(Value x);
  // Says that the weight's first `rank` dimensions only stack tensors which the update treats one
  // by one, and that all its values begin with those dimensions. Ranks then share out the stack.
  void SetStackRank(int rank) { stack_rank_ = rank; }

  // Gives the weight or a state its next value, unless the step's loss or gradient is not finite.
  void Assign(Value old, Value next);
  // Leaves the whole update to a rule of FusedUpdate, such as AdamWUpdate.
  void RunKernel(std::string_view op, Attributes attributes);

  UpdateGraph Finish() &&;

 private:
  void FindStepScalars();

  const DType precision_;
  const ParameterGroup group_;
  GraphBuilder builder_;
  std::vector<Value> updated_;  // The weight and its state.
  Value raw_gradient_;
  Value settings_;
  Value totals_;
  Value gradient_factor_;
  Value is_sound_;
  std::vector<TensorId> marked_whole_;
  bool runs_kernel_ = false;
  int stack_rank_ = 0;
};

}  // namespace partita
