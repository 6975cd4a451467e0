#include "tests/training/random_model.h"

#include <algorithm>
#include <random>

#include "ops_info/ops/functions.h"

namespace partita {
namespace {

constexpr int kFewestRows = 5;

// Every value that it keeps is [rows, length, width].
class RandomModel {
 public:
  RandomModel(GraphBuilder& builder, uint64_t seed) : builder_(builder), engine_(seed) {}

  void Build() {
    const Value ids = builder_.Input("ids", DType::kInt64, {rows_, length_});
    const Value table = Weight({7 + Below(5), width_});
    values_ = {Gather(table, ids, 0) +
               builder_.Input("extra", DType::kFloat32, {rows_, 1, width_})};
    for (int layer = 0, layers = 6 + Below(5); layer < layers; ++layer) {
      const GraphBuilder::Scope scope(builder_, fmt::format("layer{}", layer));
      const Value x = values_.back();
      const Value branch = Unary("Tanh", Layer(x, layer));
      values_.push_back(Below(2) == 0 ? branch + Earlier() : branch);
    }
    const Value head = Below(2) == 0 ? Transpose(table, {1, 0}) : Weight({width_, 5});
    builder_.Output(MatMul(values_.back(), head));
  }

 private:
  int Below(size_t count) { return engine_() % count; }
  Value Earlier() { return values_[Below(values_.size())]; }

  Value Weight(const Shape& shape) {
    const bool trains = weights_ == 0 || Below(8) > 0;
    return builder_.Parameter(fmt::format("w{}", weights_++), shape, trains);
  }

  Value Square() {
    if (squares_.empty() || Below(2) == 0) squares_.push_back(Weight({width_, width_}));
    return squares_[Below(squares_.size())];
  }

  Value SelfAttention(Value x, int stream) {
    std::vector<Value> parts =
        Split(MatMul(x, Weight({width_, 3 * width_})), -1, {width_, width_, width_});
    for (Value& part : parts) part = Reshape(part, {rows_, length_, heads_, width_ / heads_});
    const AttentionOptions options{
        .causal = Below(2) == 0, .dropout = 0.2 * Below(2), .dropout_stream = stream};
    const auto attend = Below(2) == 0 ? Attention : UnfusedAttention;
    return Reshape(attend(parts[0], parts[1], parts[2], options), x.shape());
  }

  Value Layer(Value x, int stream) {
    switch (Below(12)) {
      case 0: return MatMul(x, Square());
      case 1: return Reshape(MatMul(Reshape(x, {rows_ * length_, width_}), Square()), x.shape());
      case 2: return Einsum("bsd,st->btd", {x, Weight({length_, length_})});
      case 3: return x * Earlier();
      case 4: return x + Weight({length_, 1});
      case 5: return x - ReduceMean(Earlier(), {1}, /*keep_dims=*/true);
      case 6: return Dropout(x, 0.3, stream);
      case 7: return RmsNorm(x, Weight({width_}), 0.1);
      case 8: return Softmax(x, 1 + Below(2));
      case 9: return Slice(Concat({x, Earlier()}, 2), 2, 1, width_);
      case 10:
        return Reshape(Transpose(Reshape(x, {rows_, width_, length_}), {0, 2, 1}), x.shape());
      default: return SelfAttention(x, stream);
    }
  }

  GraphBuilder& builder_;
  std::mt19937_64 engine_;
  const int64_t rows_ = kFewestRows + Below(4);
  const int64_t length_ = 2 + Below(4);
  const int64_t heads_ = 1 + Below(3);
  const int64_t width_ = heads_ * (2 + Below(2));
  int weights_ = 0;
  std::vector<Value> values_;
  std::vector<Value> squares_;
};

}  // namespace

void BuildRandomModel(GraphBuilder& builder, uint64_t seed) { RandomModel(builder, seed).Build(); }

SearchOptions RandomSearchOptions(int ranks, uint64_t seed) {
  std::mt19937_64 engine(~seed);
  const auto below = [&](int count) -> int { return engine() % count; };
  SearchOptions options{.strategy = {.kind = StrategyName::Kind::kRandom, .seed = seed},
                        .stages = 1 + below(std::min(ranks, 4)),
                        .microbatches = 1 + below(kFewestRows),
                        .schedule = static_cast<ScheduleKind>(below(3))};
  if (options.stages > 1) options.interleave = 1 + below(3);
  return options;
}

}  // namespace partita
