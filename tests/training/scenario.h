#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "api/trainer.h"
#include "ops_info/ops/functions.h"
#include "tests/training/placement.h"

namespace partita {

// A job for ranks that are threads. By default it takes one step of SGD at rate 1 in float64, so
// each weight falls by its gradient.
struct Scenario {
  // Parameters without given values start at random.
  explicit Scenario(const std::function<void(GraphBuilder&)>& build,
                    LossKind loss = LossKind::kCrossEntropy, const Arrays& weights = {});

  RunOptions run;
  Hyperparameters hyperparameters{.learning_rate = {1}};
  Arrays data;  // One batch, which every step reads. Without it, each step has random rows.
  int steps = 1;
  bool keep_outputs = false;
  bool reads_ahead = false;
};

struct Outcome {
  struct Rank {
    Program program;
    Arrays held;  // Its shard of each parameter that it stores, at the end.
    std::vector<StepReport> steps;
  };

  Job job;
  std::vector<Rank> ranks;
  Arrays initial_weights;
  Arrays weights;
  std::vector<std::vector<Array>> outputs;  // For each step.

  const StepReport& step(int index = 0) const { return ranks[0].steps[index]; }
  // How far a parameter has fallen.
  Array Fall(const std::string& name) const;
};

// Under the plan that `scenario.run.planning` asks for.
Outcome TrainOn(const Scenario& scenario, int ranks);
Outcome TrainOn(Scenario scenario, const Placement& placement);
Outcome TrainAlone(Scenario scenario);

// In the losses, the gradient norms, the outputs and the final weights.
testing::AssertionResult Agree(const Outcome& actual, const Outcome& expected,
                               double tolerance = 1e-10);
// Whether so many ranks hold the whole parameter, with the same bits.
testing::AssertionResult CopiesAreIdentical(const Outcome& outcome, const std::string& name,
                                            int copies);
testing::AssertionResult AllNear(const Array& actual, double expected, double tolerance = 1e-12);

Array Filled(const Shape& shape, double value);
// 0, 1, 2 and so on.
Array Counting(const Shape& shape);
Value FloatInput(GraphBuilder& builder, const Shape& shape);
Value SumOfAll(Value x);
// x w + b, in a scope and with parameters of that name.
Value Dense(Value x, const std::string& name, int64_t width);

// Checks a batch whose four rows hold 0, 1, 3 and 12 labels that count.
void ExpectLossOverSixteenLabels(const Placement& placement);

}  // namespace partita
