// Random models that are full of what fuses, under random plans.

#include <cstring>
#include <random>
#include <set>

#include "tests/training/random_model.h"
#include "tests/training/scenario.h"

namespace partita {
namespace {

// Every value that it keeps is [rows, length, width].
class FusableModel {
 public:
  FusableModel(GraphBuilder& builder, uint64_t seed) : builder_(builder), engine_(seed) {}

  void Build() {
    const Value table = Weight({7 + Below(5), width_});
    values_ = {Gather(table, builder_.Input("ids", DType::kInt64, {rows_, length_}), 0)};
    for (int layer = 0, layers = 8 + Below(6); layer < layers; ++layer) {
      const GraphBuilder::Scope scope(builder_, fmt::format("layer{}", layer));
      Value x = Layer(values_.back(), layer);
      if (Below(2) == 0) x = x + Earlier();
      // Values stay near 1, so that one tolerance serves all models.
      values_.push_back(Below(2) == 0 ? Unary("Tanh", x) : Norm(x));
    }
    const Value x = values_.back();
    builder_.Output(Below(2) == 0 ? Einsum("bsd,vd->bsv", {x, table}) : Linear(x, 5));
  }

 private:
  int Below(size_t count) { return engine_() % count; }
  Value Earlier() { return values_[Below(values_.size())]; }
  Value Weight(const Shape& shape) {
    return builder_.Parameter(fmt::format("w{}", weights_++), shape);
  }

  Value Linear(Value x, int64_t width) {
    const Value product = MatMul(x, Weight({x.dim(-1), width}));
    return Below(3) == 0 ? product : product + Weight({width});
  }

  Value Norm(Value x) {
    const Value scale = Weight({width_});
    return Below(2) == 0 ? RmsNorm(x, scale, 1) : LayerNorm(x, scale, Weight({width_}), 1);
  }

  Value Activation(Value x) {
    constexpr std::array kNames = {"Gelu", "GeluTanh", "GeluTanh", "Silu", "Sigmoid", "Softplus"};
    return Unary(kNames[Below(kNames.size())], x);
  }

  Value SelfAttention(Value x, int stream) {
    const int64_t key_width = Below(2) == 0 ? width_ : width_ / heads_;
    std::vector<Value> parts =
        Split(Linear(x, width_ + 2 * key_width), -1, {width_, key_width, key_width});
    for (Value& part : parts) {
      part = Reshape(part, {rows_, length_, part.dim(-1) * heads_ / width_, width_ / heads_});
    }
    AttentionOptions options{
        .scale = 0.3, .causal = Below(2) == 0, .dropout = 0.2 * Below(2), .dropout_stream = stream};
    if (options.causal && stream % 2 == 0) {
      std::vector<int64_t> starts(length_);
      for (int64_t i = 0; i < length_; ++i) starts[i] = i / 3 * 3;
      options.document_starts =
          Expand(x.builder().Constant(Array::FromInts({length_}, starts)), {rows_, length_});
      options.window = 2;
      options.cap = 0.5;
      options.sinks = Weight({heads_});
    }
    return Reshape(Attention(parts[0], parts[1], parts[2], options), x.shape());
  }

  // A tree of elementwise operators, whose operands broadcast in every way and in several shapes.
  Value Expression(Value x, int depth) {
    if (depth == 0) return Below(2) == 0 ? x : Earlier();
    const Value a = Expression(x, depth - 1);
    const auto some = [&](int64_t extent) { return Below(2) == 0 ? extent : 1; };
    switch (Below(7)) {
      case 0: return Activation(a);
      case 1: return a * Weight({some(length_), some(width_)});
      case 2: return Reshape(Reshape(a, {rows_, width_, length_}) + Weight({length_}), x.shape());
      case 3: return a - ReduceMean(a, {1 + Below(2)}, /*keep_dims=*/true);
      case 4: return a * Unary("Sigmoid", Expression(x, depth - 1));
      case 5: return a * 0.5 + Expand(Weight({width_}), x.shape());
      default: return a - Expression(x, depth - 1);
    }
  }

  Value Layer(Value x, int stream) {
    switch (Below(9)) {
      case 0: return Linear(Activation(Linear(x, 7)), width_);
      case 1: {
        const Value gate = Activation(Linear(x, 5));
        return Linear(gate * Linear(x, 5), width_);
      }
      case 2: return Dropout(Linear(x, width_), 0.3, stream);
      case 3: return SelfAttention(x, stream);
      case 4: {
        if (!shared_) shared_ = Weight({width_, width_});
        const Value first = MatMul(x, shared_);
        return first + MatMul(Earlier(), shared_);
      }
      case 5: return x + Linear(Norm(x), width_);
      default: return Expression(x, 1 + Below(4));
    }
  }

  GraphBuilder& builder_;
  std::mt19937_64 engine_;
  const int64_t rows_ = 5 + Below(4);
  const int64_t length_ = 2 + Below(4);
  const int64_t heads_ = 1 + Below(3);
  const int64_t width_ = heads_ * (2 + Below(3));
  int weights_ = 0;
  std::vector<Value> values_;
  Value shared_;
};

// Ranks that hold the same shard of a parameter must hold the same bits.
testing::AssertionResult ReplicasAreIdentical(const Outcome& outcome) {
  std::multimap<std::string, std::pair<Shard, Array>> seen;
  for (const Outcome::Rank& rank : outcome.ranks) {
    for (const ParameterBuffers& buffers : rank.program.parameters) {
      const std::string& name = outcome.job.step.tensor(buffers.tensor).name;
      const Array& held = rank.held.at(name);
      for (auto [other, end] = seen.equal_range(name); other != end; ++other) {
        if (other->second.first == buffers.storage_shard && held.bytes() > 0 &&
            std::memcmp(other->second.second.data(), held.data(), held.bytes()) != 0) {
          return testing::AssertionFailure() << "the replicas of " << name << " differ";
        }
      }
      seen.emplace(name, std::pair(buffers.storage_shard, held));
    }
  }
  return testing::AssertionSuccess();
}

// Returns the operators that ran.
std::set<std::string> CheckSeeds(int first, int count, DType precision, double tolerance) {
  std::set<std::string> ops;
  for (int seed = first; seed < first + count; ++seed) {
    Scenario scenario([seed](GraphBuilder& builder) { FusableModel(builder, seed).Build(); });
    scenario.run.job.precision = precision;
    scenario.run.job.momentum = 0.5 * (seed % 2);
    scenario.run.job.clip = seed % 3;
    scenario.run.job.loss.label_smoothing = seed % 4 == 0 ? 0.1 : 0;
    scenario.hyperparameters.learning_rate.peak = 0.3;
    scenario.steps = 2;
    scenario.run.job.fuse = false;
    const Outcome unfused = TrainAlone(scenario);
    scenario.run.job.fuse = true;
    for (const int ranks : {1, 2 + seed % 2, 4 + seed % 3}) {
      SCOPED_TRACE(fmt::format("seed {} on {} ranks", seed, ranks));
      scenario.run.planning.search = RandomSearchOptions(ranks, 100 * seed + ranks);
      scenario.run.planning.cluster = seed / 5 % 3 == 0 ? "cpu" : "h100";
      const Outcome fused = TrainOn(scenario, ranks);
      EXPECT_TRUE(Agree(fused, unfused, tolerance));
      EXPECT_TRUE(ReplicasAreIdentical(fused));
      for (const Segment& segment : fused.ranks.back().program.segments) {
        for (const Step& step : segment.steps) {
          if (const auto* kernel = std::get_if<KernelStep>(&step.action))
            ops.insert(kernel->call->op);
        }
      }
    }
  }
  return ops;
}

TEST(RandomFusion, LearnsWhatUnfusedKernelsDo) {
  const std::set<std::string> ops = CheckSeeds(0, 24, DType::kFloat32, 2e-5);
  for (const char* op :
       {"Fused", "FusedMatMul", "AttentionPacked", "AttentionPackedGrad", "AddLayerNorm",
        "AddLayerNormGrad", "FusedCrossEntropy", "GatherGradInto", "FusedSquares", "FusedUpdate"}) {
    EXPECT_TRUE(ops.contains(op)) << op << " never ran";
  }
}

TEST(RandomFusion, LearnsWhatUnfusedKernelsDoInMixedPrecision) {
  EXPECT_TRUE(CheckSeeds(100, 12, DType::kBFloat16, 3e-2).contains("Fused"));
}

}  // namespace
}  // namespace partita
