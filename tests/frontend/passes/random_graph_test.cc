// The rules meet in more ways than examples can cover, so they are also tried on random graphs.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "ops_info/ops/functions.h"
#include "tests/frontend/passes/checks.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

class RandomGraph {
 public:
  explicit RandomGraph(uint64_t seed) : random_(seed) {}

  Graph Build() && {
    values_ = {Leaf({Extent(), Extent(), Extent(), Extent()})};
    for (int i = 0; i < 12; ++i) {
      // Mostly a chain, with some branches.
      const Value y = Step(Below(4) == 0 ? values_[Below(values_.size())] : values_.back());
      if (NumElements(y.shape()) <= 500 && y.rank() <= 6) values_.push_back(y);
    }
    builder_.Output(values_.back());
    builder_.Output(values_[Below(values_.size())]);
    return std::move(builder_).Finish();
  }

 private:
  int64_t Below(int64_t count) { return random_() % count; }
  int64_t Extent() { return 1 + Below(4); }

  // An input or a constant, which may be a broadcast.
  Value Leaf(const Shape& shape) {
    Shape stored = shape;
    for (int64_t& extent : stored) extent = Below(3) == 0 ? 1 : extent;
    const std::string name = std::to_string(builder_.graph().tensors.size());
    return Expand(Below(2) == 0
                      ? builder_.Input(name, DType::kFloat32, stored)
                      : builder_.Constant(RandomArray({DType::kFloat32, stored}, random_())),
                  shape);
  }

  Value Like(Value x) {
    const Value other = values_[Below(values_.size())];
    return other.shape() == x.shape() ? other : Leaf(x.shape());
  }

  Value Regrouped(Value x) {
    Shape shape(1 + Below(5), 1);
    int64_t rest = NumElements(x.shape());
    for (int64_t prime = 2; rest > 1; ++prime) {
      for (; rest % prime == 0; rest /= prime) shape[Below(shape.size())] *= prime;
    }
    return Reshape(x, shape);
  }

  Value Permuted(Value x) {
    std::vector<int64_t> permutation(x.rank());
    std::iota(permutation.begin(), permutation.end(), 0);
    for (int d = 1; d < x.rank(); ++d) std::swap(permutation[d], permutation[Below(d + 1)]);
    return Transpose(x, permutation);
  }

  Value Indices(const Shape& shape, int64_t extent) {
    return builder_.Constant(RandomArray({DType::kInt64, shape}, random_(), -extent, extent - 1));
  }

  Value Step(Value x) {
    const int axis = Below(x.rank());
    const int64_t extent = x.dim(axis);
    const int64_t cut = Below(extent);
    Shape shape = x.shape();
    switch (Below(20)) {
      case 0:
      case 1: return Regrouped(x);
      case 2:
      case 3:
      case 4: return Permuted(x);
      case 5:
        shape.insert(shape.begin() + axis, 1);
        x = Reshape(x, shape);
        shape[axis] = Extent();
        return Expand(x, shape);
      case 6:
        return Below(2) == 0 ? Slice(x, axis, cut, extent - cut) : Slice(x, axis, cut, cut + 1, -1);
      case 7: return cut == 0 ? x : Split(x, axis, {cut, extent - cut})[Below(2)];
      case 8:
        return cut == 0 ? x
                        : Concat({Slice(x, axis, cut, extent - cut), Slice(x, axis, 0, cut)}, axis);
      case 9: return Concat({x, Like(x)}, axis);
      case 10: return Gather(x, Indices({1 + Below(3)}, extent), axis);
      case 11: return GatherElements(x, Indices(shape, extent), axis);
      case 12: return x + Like(x);
      case 13: return Unary("Tanh", x) * (0.5 * Below(4));
      case 14: {
        const Value negative = Binary("Less", Leaf(shape), ScalarLike(x, 0));
        return Below(2) == 0 ? Where(Unary("Not", negative), x, Like(x))
                             : x + (Cast(negative, x.dtype()) - 1) * 2;
      }
      case 15: return Below(2) == 0 ? ReduceMean(x, {axis}, true) : ReduceMax(x, {axis}, true);
      case 16: return Below(2) == 0 ? Softmax(x, axis) : CumSum(x, axis) / extent;
      case 17: return RmsNorm(x, Leaf({x.dim(-1)}), 0.1);
      case 18: return MatMul(x, Transpose(Leaf({Extent(), x.dim(-1)}), {1, 0}));
      default: return x.rank() < 3 ? x : Attend(x);
    }
  }

  Value Attend(Value x) {
    std::vector<int64_t> swap(x.rank());
    std::iota(swap.begin(), swap.end(), 0);
    std::swap(swap.back(), swap.end()[-2]);
    const Value scores = MatMul(x, Transpose(Like(x), swap)) * 0.5;
    const Value probabilities = Softmax(scores + Leaf(scores.shape()), -1);
    return MatMul(probabilities, Like(x));
  }

  std::mt19937_64 random_;
  GraphBuilder builder_;
  std::vector<Value> values_;
};

TEST(RandomGraphTest, OptimizingKeepsTheOutputsAndGivesUniqueNames) {
  for (uint64_t seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Graph graph = OptimizedAndChecked(RandomGraph(seed).Build(), seed % 8 != 0);
    std::set<std::string> names;
    for (const Node& node : graph.nodes) EXPECT_TRUE(names.insert(node.name).second) << node.name;
  }
}

}  // namespace
}  // namespace partita
