#pragma once

// A loss that the model computes itself, over a batch that runs in parts.

#include <optional>
#include <string>
#include <string_view>

#include "ops_info/builder.h"

namespace partita {

// The input with this prefix and the number k holds, in every row, output k of SplitLoss::counts.
inline constexpr std::string_view kBatchCountPrefix = "loss/batch_count_";

struct SplitLoss {
  // Its one output, over some rows of the batch, is those rows' part of the loss: the parts add up.
  // Empty if the loss is not linear in its sums over rows, or the model ties rows together.
  std::optional<Graph> model;
  // What must be known of the whole batch first, such as how many labels count. It reads only data.
  Graph counts;
  bool depends_on_counts = false;
};

SplitLoss SplitOwnLoss(const Graph& model);

struct Fraction {
  Value sum;
  Value count;
};

// If `loss` is a sum over a count that the data alone decides. Both then add up over batches.
std::optional<Fraction> AsFraction(Value loss);

}  // namespace partita
