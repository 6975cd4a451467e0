#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace partita {

enum class LossKind : uint8_t { kCrossEntropy, kMse, kModel };

struct LossOptions {
  LossKind kind = LossKind::kCrossEntropy;
  double label_smoothing = 0;
};

inline constexpr std::string_view kLabelsName = "labels";
// An input of evaluation graphs: false for the rows that only pad the last batch.
inline constexpr std::string_view kRealRowsName = "loss/real_rows";

// What a training step adds up of one routed layer, over all ranks and micro-batches.
struct RouterTotals {
  std::string name;
  std::string bias;       // The parameter, if it has one.
  TensorId load = kNone;  // int64 [experts]: how often each was chosen.
  // With a balancing loss: the sum of the rows' terms. Its gradient starts where it is computed.
  TensorId imbalance = kNone;
};

// A model with its loss. The loss is `loss_sum` over the count, both summed over all ranks and
// micro-batches first, so that it is never a mean of means.
struct LossGraph {
  Graph graph;
  int model_outputs = 0;  // The first of graph.outputs; the totals follow them.
  TensorId loss_sum = kNone;
  TensorId count = kNone;             // If there is none, the count is `slots`.
  TensorId correct = kNone;           // Labels that are the likeliest class; only in evaluation.
  int64_t slots = 1;                  // The count if no label is ignored.
  std::vector<RouterTotals> routers;  // Only in training.
};

// In training, the model's outputs are dropped unless `keep_outputs`. The nodes are named
// "loss/...".
LossGraph AddLoss(Graph model, const LossOptions& options, bool training, bool keep_outputs);

}  // namespace partita
