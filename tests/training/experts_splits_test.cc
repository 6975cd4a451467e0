// The operator Experts under the strategies in which no token travels.

#include <gmock/gmock.h>

#include <set>

#include "ops_info/ops/experts.h"
#include "tests/support/refusal.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

constexpr int64_t kExperts = 3, kInner = 3, kWidth = 4, kChoices = 2;

// As in gpt-oss, with a limit that these small weights reach.
Value Clamped(const std::vector<Value>& v) {
  const auto at_most = [](Value x) {
    const Value limit = ScalarLike(x, 0.25);
    return Where(Binary("Less", limit, x), limit, x);
  };
  const Value gate = at_most(v[0]);
  return (-at_most(-at_most(v[1])) + 1) * gate * Unary("Sigmoid", gate * 1.75);
}

// Every expert on every token, with ordinary operators.
Value DenseExperts(Value x, Value ids, Value gates, const ExpertWeights& weights) {
  const Value projected = Einsum("bsd,epfd->bsepf", {x, weights.up}) + weights.up_bias;
  std::vector<Value> halves = Split(projected, 3, {1, 1});
  for (Value& half : halves) half = Reshape(half, {x.dim(0), x.dim(1), kExperts, kInner});
  const Value all = Einsum("bsef,edf->bsed", {Clamped(halves), weights.down}) + weights.down_bias;
  const Value chosen =
      Binary("Equal", Reshape(ids, {x.dim(0), x.dim(1), kChoices, 1}), Iota(x.builder(), kExperts));
  return Einsum("bse,bsed->bsd", {Einsum("bsk,bske->bse", {gates, Cast(chosen, x.dtype())}), all});
}

Value RoutedLayer(Value x, const std::string& name, bool is_dense) {
  GraphBuilder& b = x.builder();
  const Value scores = Softmax(Dense(x, name + ".router", kExperts), -1);
  const GraphBuilder::Scope scope(b, name);
  const Value ids = TopIndices(scores, -1, kChoices);
  const Value gates = GatherElements(scores, ids, -1);
  const ExpertWeights weights{b.Parameter(name + ".up", {kExperts, 2, kInner, kWidth}),
                              b.Parameter(name + ".down", {kExperts, kWidth, kInner}),
                              b.Parameter(name + ".up_bias", {kExperts, 2, kInner}),
                              b.Parameter(name + ".down_bias", {kExperts, kWidth})};
  return x + (is_dense ? DenseExperts(x, ids, gates, weights)
                       : Experts(x, ids, gates, weights, Clamped));
}

Scenario TwoLayers(DType precision, bool is_dense = false) {
  Scenario scenario(
      [is_dense](GraphBuilder& b) {
        const Value x = FloatInput(b, {6, 5, kWidth});
        b.Output(RoutedLayer(RoutedLayer(x, "first", is_dense), "second", is_dense));
      },
      LossKind::kMse);
  scenario.run.job.precision = precision;
  scenario.hyperparameters.learning_rate.peak = 0.2;
  scenario.steps = 2;
  return scenario;
}

std::vector<Step> StepsOf(const Program& program) {
  std::vector<Step> steps;
  for (const Segment& segment : program.segments)
    steps.insert(steps.end(), segment.steps.begin(), segment.steps.end());
  return steps;
}

std::vector<Call> CallsOf(const Program& program, std::string_view op) {
  std::vector<Call> calls;
  for (const Step& step : StepsOf(program)) {
    const auto* kernel = std::get_if<KernelStep>(&step.action);
    if (kernel != nullptr && kernel->call->op == op) calls.push_back(*kernel->call);
  }
  return calls;
}

// Each axis splits the factor of that name.
std::function<void(const StepGraph&, Plan&)> ExpertsSplitBy(const std::string& strategy,
                                                            const Mesh& mesh) {
  return [=](const StepGraph& step, Plan& plan) {
    for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
      const OperatorKind& kind = step.KindOf(op);
      if (kind.node().op != "Experts") continue;
      plan.operators[op].strategy = ParseLayout(strategy, mesh, kind.factors().names, "Experts");
    }
  };
}

TEST(ExpertsSplits, TheOperatorLearnsWhatEveryExpertOnEveryTokenDoes) {
  EXPECT_TRUE(Agree(TrainAlone(TwoLayers(DType::kFloat64)),
                    TrainAlone(TwoLayers(DType::kFloat64, /*is_dense=*/true))));
}

// Four ranks leave one without an expert, or without any of the inner width.
TEST(ExpertsSplits, EverySplitLearnsWhatOneDeviceDoes) {
  const std::pair<const char*, Mesh> splits[] = {{"(e)", LineOf(2)},      {"(e)", LineOf(4)},
                                                 {"(f)", LineOf(2)},      {"(f)", LineOf(4)},
                                                 {"(s)", LineOf(3)},      {"(e f)", Mesh({2, 2})},
                                                 {"(b e)", Mesh({2, 2})}, {"(f s)", Mesh({2, 2})}};
  for (const auto& [precision, tolerance] :
       {std::pair{DType::kFloat64, 1e-10}, {DType::kFloat32, 2e-5}}) {
    const Scenario scenario = TwoLayers(precision);
    const Outcome alone = TrainAlone(scenario);
    int turn = precision == DType::kFloat32 ? 1 : 0;
    for (const auto& [strategy, mesh] : splits) {
      const Recompute recompute =
          std::array{Recompute::kNone, Recompute::kNeeded, Recompute::kWhole}[turn++ % 3];
      const Placement placement{.meshes = {mesh},
                                .microbatches = 1 + turn % 2,
                                .recompute = recompute,
                                .edit = ExpertsSplitBy(strategy, mesh)};
      EXPECT_TRUE(Agree(TrainOn(scenario, placement), alone, tolerance))
          << strategy << " on " << ToString(mesh) << " in " << NameOf(precision);
    }
  }
}

TEST(ExpertsSplits, TheWeightsGradientsMayBePutOff) {
  const Scenario scenario = TwoLayers(DType::kFloat32);
  const Outcome outcome = TrainOn(scenario, {.meshes = {LineOf(2), LineOf(2)},
                                             .chunk_starts = {"second.router/*"},
                                             .microbatches = 3,
                                             .schedule = ScheduleKind::kZeroBubble,
                                             .edit = ExpertsSplitBy("(e)", LineOf(2))});
  EXPECT_TRUE(Agree(outcome, TrainAlone(scenario), 2e-5));
  std::set<Phase> phases;
  for (const Segment& segment : outcome.ranks[3].program.segments) {
    for (const Step& step : segment.steps) {
      const auto* kernel = std::get_if<KernelStep>(&step.action);
      if (kernel != nullptr && kernel->call->op == "ExpertsWeightGrad")
        phases.insert(segment.phase);
    }
  }
  EXPECT_THAT(phases, testing::ElementsAre(Phase::kWeightGradient));
}

TEST(ExpertsSplits, TheWeightsGradientsAreAddedInPlaceInFloat32) {
  Scenario scenario = TwoLayers(DType::kBFloat16);
  scenario.steps = 1;
  const Outcome fused = TrainOn(scenario, {.microbatches = 3});
  int in_place = 0;
  for (const Step& step : StepsOf(fused.ranks[0].program)) {
    const auto* kernel = std::get_if<KernelStep>(&step.action);
    if (kernel == nullptr || kernel->call->op != "ExpertsWeightGrad") continue;
    EXPECT_EQ(kernel->call->outputs[0].dtype, DType::kFloat32);
    EXPECT_EQ(step.reads.back(), step.writes[0]);
    ++in_place;
  }
  EXPECT_GE(in_place, 8);
  scenario.run.job.fuse = false;
  EXPECT_TRUE(Agree(fused, TrainOn(scenario, {.microbatches = 3}), 1e-2));
}

TEST(ExpertsSplits, FrozenWeightsGetNoGradient) {
  Scenario scenario = TwoLayers(DType::kFloat32);
  scenario.run.job.load = [load = scenario.run.job.load](const ModelOptions& options) {
    Model model = load(options);
    for (Tensor& tensor : model.graph.tensors) tensor.trainable &= !tensor.name.ends_with(".up");
    return model;
  };
  const Program program = TrainAlone(scenario).ranks[0].program;
  EXPECT_THAT(CallsOf(program, "ExpertsGrad"), testing::SizeIs(2));
  EXPECT_THAT(CallsOf(program, "ExpertsWeightGrad"), testing::SizeIs(6));
}

TEST(ExpertsSplits, NothingElseMayReadAPrivateOutput) {
  const Scenario scenario(
      [](GraphBuilder& b) {
        RoutedLayer(FloatInput(b, {6, 5, kWidth}), "layer", /*is_dense=*/false);
        const Node experts = b.graph().nodes.end()[-2];
        b.Output(Unary("Tanh", b.ValueOf(experts.outputs[1])));
      },
      LossKind::kMse);
  EXPECT_REFUSED(LoadJob(scenario.run.job), "output 1 is only for its own gradient");
}

}  // namespace
}  // namespace partita
