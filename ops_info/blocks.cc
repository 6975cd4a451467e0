#include "ops_info/blocks.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace partita {
namespace {

constexpr int kMostBlocksInLayer = 16;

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

bool HoldsMatrix(const StepGraph& step, OperatorId first, OperatorId last) {
  return std::any_of(&step.operators[first], &step.operators[last - 1] + 1, [&](const auto& op) {
    return std::ranges::any_of(op.inputs, [&](TensorId t) {
      return step.IsParameter(t) && step.tensor(t).shape.size() > 1;
    });
  });
}

}  // namespace

void AssignBlocks(StepGraph& step) {
  std::vector<OperatorId> ends = FindValleys(CountPassing(step));
  ends.push_back(step.operators.size());
  int block = 0;
  bool has_matrix = false;
  OperatorId first = 0;
  for (const OperatorId end : ends) {
    const bool brings_matrix = HoldsMatrix(step, first, end);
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
  // Blocks count as alike if their weights are: the first may differ in what it computes once.
  std::map<std::vector<Shape>, int> ids;
  std::vector<int> id_of_block;
  for (int b = 0; b < blocks; ++b) {
    std::vector<Shape> weights;
    for (OperatorId op = bounds[b]; op < bounds[b + 1]; ++op) {
      for (const TensorId t : step.operators[op].inputs) {
        const Shape& shape = step.tensor(t).shape;
        if (step.IsParameter(t) && shape.size() > 1) weights.push_back(shape);
      }
    }
    id_of_block.push_back(ids.emplace(weights, ids.size()).first->second);
  }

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

}  // namespace partita
