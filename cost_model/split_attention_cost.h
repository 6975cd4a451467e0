#pragma once

#include <functional>

#include "cost_model/split_attention.h"

namespace partita {

// Of one pass, on one rank.
struct SplitAttentionCost {
  double compute_seconds = 0;  // With the copies around its kernels.
  double traffic_seconds = 0;  // What those do not hide.
  double sent_bytes = 0;
};

// `kernel_seconds` prices one call of the pass's operator.
SplitAttentionCost PriceSplitAttention(const SplitAttention& split, const Resharder& resharder,
                                       const std::function<double(const OpTypes&)>& kernel_seconds);

}  // namespace partita
