#pragma once

// Mesh axes that split the sequence, except where tokens meet each other: there they split the
// heads. That is the layout of DeepSpeed-Ulysses (Jacobs et al., 2023).

#include <vector>

#include "planner/stage/restrictions.h"

namespace partita {

// The factors of attention's heads, or the like in another operator that needs its sequence whole.
// Any other operator has none.
std::vector<int> HeadFactorsOf(const OperatorKind& kind);

// `axes` must be restricted to the sequence so far.
void SplitHeadsAlong(const StepGraph& step, AxisSet axes, Restrictions& restrictions);

// The strategy in which `axes` divide the heads that the other axes leave to a rank. One all-to-all
// then leads to it.
Layout WithHeadAxesInside(const OperatorKind& kind, Layout strategy, AxisSet axes);

}  // namespace partita
