// Builds a classifier, plans it for the running ranks, and trains it on batches made here.

#include <cmath>
#include <random>

#include "api/partita.h"

using namespace partita;  // NOLINT(google-build-using-namespace)

void BuildClassifier(ModelBuilder& model) {
  Value x = model.Input("points", DType::kFloat32, {model.batch(), 2});
  for (const auto& [name, width] :
       {std::pair<std::string, int>{"in", 64}, {"hidden", 64}, {"out", 2}}) {
    const GraphBuilder::Scope scope(model, name);
    const Initialization start{.deviation = 1 / std::sqrt(x.dim(1))};
    const Value weight = model.Parameter(name + ".weight", {x.dim(1), width}, start);
    x = MatMul(x, weight) + model.Parameter(name + ".bias", {width}, {});
    if (name != "out") x = Unary("Relu", x);
  }
  model.Output(x);
}

// Points in the plane, labelled by whether they lie inside the unit circle.
Arrays DrawBatch(int64_t rows, int seed) {
  const Array points(DType::kFloat32, {rows, 2}), labels(DType::kInt64, {rows});
  std::mt19937 random(seed);
  for (float& value : points.values<float>()) value = std::normal_distribution<float>()(random);
  for (int64_t row = 0; row < rows; ++row)
    labels.values<int64_t>()[row] =
        std::hypot(points.values<float>()[2 * row], points.values<float>()[2 * row + 1]) < 1;
  return {{"points", points}, {"labels", labels}};
}

int main() {
  constexpr int kBatch = 128, kSteps = 200;
  const std::unique_ptr<World> world = JoinMpiWorld();
  const Ranks ranks(*world, [](const std::string& line) { fmt::print("{}\n", line); });

  RunOptions run;
  run.job.load = ModelBuiltBy("circle", BuildClassifier);
  run.job.model.batch = kBatch;
  run.validates = true;
  Session session(ranks, run);
  ranks.Say(session.summary());

  Trainer trainer(session, {.learning_rate = {.peak = 0.01}}, kSteps);
  for (int step = 1; step <= kSteps; ++step) {
    const double loss = trainer.Step(DrawBatch(kBatch, step)).loss;
    if (step % 50 == 0) ranks.Say(fmt::format("step {}: loss {:.4f}", step, loss));
  }
  const double accuracy = *Evaluator(session).Run(DrawBatch(1000, 0)).accuracy;
  ranks.Say(fmt::format("accuracy on new points: {:.1f}%", 100 * accuracy));
  return accuracy > 0.95 ? 0 : 1;
}
