#include "tests/training/scenario.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "api/data.h"
#include "frontend/weights.h"
#include "io/safetensors.h"
#include "runtime/comm/local_world.h"
#include "tests/io/scratch.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

Arrays WholeWeights(Session& session) {
  Arrays weights;
  const Graph& graph = session.job().step.graph;
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kParameter)) {
    if (const std::optional<Array> whole = session.Parameter(graph.tensors[t].name))
      weights[graph.tensors[t].name] = whole->CastTo(DType::kFloat64);
  }
  return weights;
}

std::vector<Array> TakeOutputs(Session& session) {
  std::vector<Array> outputs;
  for (int i = 0; i < session.job().step.model_outputs; ++i) {
    if (const std::optional<Array> whole = session.TakeStored(session.job().step.graph.outputs[i]))
      outputs.push_back(whole->CastTo(DType::kFloat64));
  }
  return outputs;
}

void TrainAsRank(const Scenario& scenario, const std::string& data_file, World& world,
                 Outcome& outcome) {
  const Ranks ranks(world);
  Session session(ranks, scenario.run, {.store_outputs = scenario.keep_outputs});
  const Job& job = session.job();
  const Dataset data = scenario.data.empty()
                           ? Dataset::Synthetic(DataFieldsOf(job), job.batch * scenario.steps, 1)
                           : Dataset({data_file}, DataFieldsOf(job));
  Outcome::Rank& own = outcome.ranks[world.rank()];
  Outcome unused;
  Outcome& shared = ranks.is_first() ? outcome : unused;
  shared.job = job;
  shared.initial_weights = WholeWeights(session);
  Trainer trainer(session, scenario.hyperparameters, scenario.steps);
  const auto rows_of = [&](int step) {
    std::vector<int64_t> rows(job.batch);
    std::iota(rows.begin(), rows.end(), step * job.batch % data.rows());
    return rows;
  };
  for (int step = 0; step < scenario.steps; ++step) {
    own.steps.push_back(trainer.Step(
        data, rows_of(step), scenario.reads_ahead ? rows_of(step + 1) : std::vector<int64_t>()));
    shared.outputs.push_back(TakeOutputs(session));
  }
  shared.weights = WholeWeights(session);
  session.executor().RefreshWeights();
  own.program = session.executor().program();
  for (const ParameterBuffers& buffers : own.program.parameters) {
    const Tensor& tensor = job.step.tensor(buffers.tensor);
    own.held[tensor.name] =
        session.executor().Read(buffers.storage, tensor.dtype, buffers.storage_shard.LocalShape());
  }
}

}  // namespace

Scenario::Scenario(const std::function<void(GraphBuilder&)>& build, LossKind loss,
                   const Arrays& weights) {
  run.job = {
      .loss = {loss}, .precision = DType::kFloat64, .optimizer = JobOptions::Optimizer::kSgd};
  run.device = {.kind = DeviceOptions::Kind::kCpu, .threads = 1};
  run.job.load = [build, weights](const ModelOptions&) {
    GraphBuilder builder;
    build(builder);
    Model model{.path = "test", .graph = std::move(builder).Finish()};
    for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter))
      model.initializations[model.graph.tensors[t].name] = {.deviation = 0.5};
    model.weights = [weights, random = RandomWeights(model, 1)](const std::string& name,
                                                                const Shard& shard) {
      return weights.contains(name) ? ExtractShard(weights.at(name), shard) : random(name, shard);
    };
    return model;
  };
}

Array Outcome::Fall(const std::string& name) const {
  std::vector<double> fall = initial_weights.at(name).ToDoubles();
  std::ranges::transform(fall, weights.at(name).ToDoubles(), fall.begin(), std::minus());
  return Array::FromDoubles(weights.at(name).shape(), fall);
}

Outcome TrainOn(const Scenario& scenario, int ranks) {
  const Scratch scratch;
  if (!scenario.data.empty()) WriteSafetensors(scratch.Path("data"), scenario.data);
  Outcome outcome;
  outcome.ranks.resize(ranks);
  RunLocalWorld(ranks,
                [&](World& world) { TrainAsRank(scenario, scratch.Path("data"), world, outcome); });
  return outcome;
}

Outcome TrainOn(Scenario scenario, const Placement& placement) {
  const Scratch scratch;
  const Job job = LoadJob(scenario.run.job, {.store_outputs = scenario.keep_outputs});
  scenario.run.planning.plan_file =
      scratch.Write("plan", PlanText(job, Place(job.step, placement)));
  return TrainOn(scenario, placement.ranks());
}

Outcome TrainAlone(Scenario scenario) {
  scenario.run.planning = {};
  return TrainOn(std::move(scenario), Placement());
}

testing::AssertionResult Agree(const Outcome& actual, const Outcome& expected, double tolerance) {
  const auto totals = [](const StepReport& report) {
    return Array::FromDoubles({2}, {report.loss, report.gradient_norm});
  };
  for (size_t step = 0; step < expected.outputs.size(); ++step) {
    for (size_t i = 0; i < expected.outputs[step].size(); ++i) {
      if (auto near = ArraysNear(actual.outputs[step].at(i), expected.outputs[step][i], tolerance);
          !near) {
        return near << " in output " << i << " of step " << step;
      }
    }
    if (auto near = ArraysNear(totals(actual.step(step)), totals(expected.step(step)), tolerance);
        !near) {
      return near << " in the loss and the gradient's norm of step " << step;
    }
  }
  for (const auto& [name, weights] : expected.weights) {
    if (auto near = ArraysNear(actual.weights.at(name), weights, tolerance); !near)
      return near << " in the parameter " << name;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult CopiesAreIdentical(const Outcome& outcome, const std::string& name,
                                            int copies) {
  std::vector<Array> found;
  for (const Outcome::Rank& rank : outcome.ranks) {
    if (rank.held.contains(name)) found.push_back(rank.held.at(name));
  }
  if (std::ssize(found) != copies)
    return testing::AssertionFailure() << found.size() << " ranks hold " << name;
  for (const Array& copy : found) {
    if (copy.shape() != outcome.weights.at(name).shape() ||
        std::memcmp(copy.data(), found[0].data(), copy.bytes()) != 0) {
      return testing::AssertionFailure() << "the copies of " << name << " differ";
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult AllNear(const Array& actual, double expected, double tolerance) {
  return ArraysNear(actual.CastTo(DType::kFloat64), Filled(actual.shape(), expected), tolerance);
}

Array Filled(const Shape& shape, double value) {
  return Array::FromDoubles(shape, std::vector(NumElements(shape), value));
}

Array Counting(const Shape& shape) {
  std::vector<double> values(NumElements(shape));
  std::iota(values.begin(), values.end(), 0);
  return Array::FromDoubles(shape, values);
}

Value FloatInput(GraphBuilder& builder, const Shape& shape) {
  return builder.Input("x", DType::kFloat32, shape);
}

Value SumOfAll(Value x) {
  std::vector<int64_t> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return ReduceSum(x, axes);
}

Value Dense(Value x, const std::string& name, int64_t width) {
  GraphBuilder& builder = x.builder();
  const Value weight = builder.Parameter(name + ".weight", {x.dim(-1), width});
  const Value bias = builder.Parameter(name + ".bias", {width});
  const GraphBuilder::Scope scope(builder, name);
  return MatMul(x, weight) + bias;
}

void ExpectLossOverSixteenLabels(const Placement& placement) {
  std::vector<int64_t> labels;
  for (const int counted : {0, 1, 3, 12}) {
    for (int i = 0; i < 12; ++i) labels.push_back(i < counted ? i % 3 : kIgnoredLabel);
  }
  Scenario scenario([](GraphBuilder& builder) {
    builder.Output(Dense(FloatInput(builder, {4, 12, 2}), "a", 3));
  });
  scenario.data = {{"x", RandomArray({DType::kFloat32, {4, 12, 2}}, 1)},
                   {"labels", Array::FromInts({4, 12}, labels)}};
  scenario.keep_outputs = true;
  const Outcome outcome = TrainOn(scenario, placement);
  const std::vector<double> logits = outcome.outputs[0][0].ToDoubles();
  double sum = 0;
  for (size_t i = 0; i < labels.size(); ++i) {
    if (labels[i] == kIgnoredLabel) continue;
    const double* row = &logits[3 * i];
    sum += std::log(std::exp(row[0]) + std::exp(row[1]) + std::exp(row[2])) - row[labels[i]];
  }
  EXPECT_NEAR(outcome.step().loss, sum / 16, 1e-12);
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario)));
}

}  // namespace partita
