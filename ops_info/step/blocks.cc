#include "ops_info/step/blocks.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ops_info/step/low_rank.h"

namespace partita {
namespace {

constexpr int kMostBlocksInLayer = 16;
constexpr int kMostMatricesInBranch = 4;

// For each place before an operator, and at the end: how many activations pass it.
std::vector<int> CountPassing(const StepGraph& step) {
  std::vector<int> passing(step.operators.size() + 1);
  for (const TensorUse& use : step.uses) {
    if (use.producer.op == kNone || use.readers.empty()) continue;
    ++passing[use.producer.op + 1];
    --passing[use.readers.back().op + 1];
  }
  std::partial_sum(passing.begin(), passing.end(), passing.begin());
  return passing;
}

// The places between operators where that count is at a local minimum.
std::vector<OperatorId> FindValleys(const std::vector<int>& passing) {
  std::vector<OperatorId> valleys;
  const int end = passing.size() - 1;
  for (int first = 1, last = 1; first < end; first = last) {
    while (last < end && passing[last] == passing[first]) ++last;
    const bool falls = first == 1 || passing[first - 1] > passing[first];
    const bool rises = last == end || passing[last] > passing[first];
    for (int place = first; place < last && falls && rises; ++place) valleys.push_back(place);
  }
  return valleys;
}

// For each place, how many operators before it read a weight matrix.
std::vector<int> CountMatrices(const StepGraph& step) {
  std::vector<int> matrices = {0};
  for (const Operator& op : step.operators) {
    const bool reads_one = std::ranges::any_of(op.inputs, [&](TensorId t) {
      return step.IsParameter(t) && step.tensor(t).shape.size() > 1;
    });
    const bool counts = reads_one && !IsLowRank(step.kinds[op.kind]->node());
    matrices.push_back(matrices.back() + (counts ? 1 : 0));
  }
  return matrices;
}

// A valley with a deeper one close by on either side lies inside a residual branch.
std::vector<OperatorId> DeepValleys(const std::vector<int>& passing,
                                    const std::vector<int>& matrices) {
  const std::vector<OperatorId> valleys = FindValleys(passing);
  const auto has_deeper = [&](int v, int direction) {
    for (int other = v; other >= 0 && other < std::ssize(valleys); other += direction) {
      if (std::abs(matrices[valleys[other]] - matrices[valleys[v]]) > kMostMatricesInBranch) break;
      if (passing[valleys[other]] < passing[valleys[v]]) return true;
    }
    return false;
  };
  std::vector<OperatorId> deep;
  for (int v = 0; v < std::ssize(valleys); ++v) {
    if (!has_deeper(v, -1) || !has_deeper(v, 1)) deep.push_back(valleys[v]);
  }
  return deep;
}

// For each block, a number that it shares with those that are alike. They count as alike if their
// weights are: the first may differ in what it computes once.
std::vector<int> NumberAlikeBlocks(const StepGraph& step, const std::vector<OperatorId>& bounds) {
  std::map<std::vector<Shape>, int> ids;
  std::vector<int> id_of_block;
  std::map<int, int> routed_after;  // By the block before it.
  for (size_t b = 0; b + 1 < bounds.size(); ++b) {
    std::vector<Shape> weights;
    bool is_routed = false;
    for (OperatorId op = bounds[b]; op < bounds[b + 1]; ++op) {
      for (const TensorId t : step.operators[op].inputs) {
        const Shape& shape = step.tensor(t).shape;
        if (step.IsParameter(t) && shape.size() > 1 && !IsLowRank(step.KindOf(op).node()))
          weights.push_back(shape);
        is_routed |= step.types[t].Has(Role::kExperts);
      }
    }
    id_of_block.push_back(ids.emplace(weights, ids.size()).first->second);
    if (is_routed && b > 0) routed_after.emplace(id_of_block[b - 1], id_of_block[b]);
  }
  // A dense block that stands where others are routed makes a layer as they do.
  for (size_t b = id_of_block.size() - 1; b > 0; --b) {
    const auto routed = routed_after.find(id_of_block[b - 1]);
    if (routed != routed_after.end() && routed->first != routed->second)
      id_of_block[b] = routed->second;
  }
  return id_of_block;
}

}  // namespace

void AssignBlocks(StepGraph& step) {
  const std::vector<int> matrices = CountMatrices(step);
  std::vector<OperatorId> ends = DeepValleys(CountPassing(step), matrices);
  ends.push_back(step.operators.size());
  int block = 0;
  bool has_matrix = false;
  OperatorId first = 0;
  for (const OperatorId end : ends) {
    const bool brings_matrix = matrices[end] > matrices[first];
    if (has_matrix && brings_matrix) ++block;
    has_matrix |= brings_matrix;
    for (; first < end; ++first) step.operators[first].block = block;
  }
}

std::vector<OperatorId> BlockBounds(const StepGraph& step) {
  std::vector<OperatorId> bounds;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    if (step.operators[op].block == std::ssize(bounds)) bounds.push_back(op);
  }
  bounds.push_back(step.operators.size());
  return bounds;
}

std::vector<OperatorId> LayerBounds(const StepGraph& step) {
  const std::vector<OperatorId> bounds = BlockBounds(step);
  const int blocks = bounds.size() - 1;
  const std::vector<int> id_of_block = NumberAlikeBlocks(step, bounds);

  int best_first = 0, best_period = 1, best_repeats = 0;
  for (int period = 1; period <= kMostBlocksInLayer; ++period) {
    int first = 0;
    for (int b = period; b < blocks; ++b) {
      if (id_of_block[b] != id_of_block[b - period]) first = b - period + 1;
      const int repeats = (b + 1 - first) / period;
      if (repeats > 1 && repeats * period > best_repeats * best_period) {
        std::tie(best_first, best_period, best_repeats) = std::tie(first, period, repeats);
      }
    }
  }
  std::vector<OperatorId> layers;
  for (int layer = 0; layer <= best_repeats && best_repeats > 0; ++layer) {
    layers.push_back(bounds[best_first + layer * best_period]);
  }
  return layers;
}

std::vector<int> FirstAlikeKinds(const StepGraph& step) {
  using Nodes = std::vector<std::tuple<std::string, std::string, std::vector<TensorId>>>;
  std::map<std::tuple<Nodes, std::vector<FactoredType>, std::vector<bool>>, int> first_of_key;
  std::vector<int> firsts;
  for (const auto& kind : step.kinds) {
    Nodes nodes;
    for (const Node& node : kind->graph.nodes) {
      Attributes attributes = node.attributes;
      attributes.Set("stream", 0);
      nodes.emplace_back(node.op, attributes.ToString(), node.inputs);
    }
    const int own = firsts.size();
    const bool draws = kind->node().attributes.Has("stream");
    firsts.push_back(
        draws ? first_of_key.try_emplace({nodes, kind->factoring.tensors, kind->for_weights}, own)
                    .first->second
              : own);
  }
  return firsts;
}

}  // namespace partita
