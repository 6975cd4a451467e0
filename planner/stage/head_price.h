#pragma once

#include "cost_model/resharding.h"
#include "ops_info/step/head.h"

namespace partita {

// A head that runs in blocks of rows, for one micro-batch in which every row has a label.
struct HeadPrice {
  double seconds = 0;
  double bytes = 0;  // That it holds meanwhile, besides its operands and their gradients.
};

// Under a strategy of its product, on the member with the largest shards. It prices the very steps
// that the lowering emits. With `accumulates`, there are several micro-batches.
HeadPrice PriceHead(const StepGraph& step, const Head& head, Layout strategy, Resharder& resharder,
                    bool accumulates);

}  // namespace partita
