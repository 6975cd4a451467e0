#pragma once

#include <algorithm>
#include <cstdint>

#include "graph/reduction.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// How a reduction spreads over the GPU. Where results are too few to fill it, each one's terms are
// divided into parts, which a second kernel combines.
struct ReductionGrid {
  int64_t results = 1;
  int64_t terms = 1;  // Of each result.
  int64_t parts = 1;
  bool warp_per_part = false;

  // `adjacent` says that a result's terms are neighbours in memory, so a warp reads them together.
  static ReductionGrid For(int64_t results, int64_t terms, bool adjacent) {
    constexpr int64_t kThreadsWanted = 1 << 18;
    constexpr int64_t kFewestTermsEach = 16;
    constexpr int64_t kMostParts = 4096;
    const int64_t lanes = adjacent && terms >= kFewestTermsEach ? 32 : 1;
    const int64_t parts = std::min(kThreadsWanted / results, terms / kFewestTermsEach) / lanes;
    return {results, terms, std::clamp<int64_t>(parts, 1, kMostParts), lanes > 1};
  }

  int64_t WorkspaceBytes() const { return parts == 1 ? 0 : parts * results * sizeof(double); }
};

// Term t of result r lies at kept(r) + reduced(t).
struct AxesReduction {
  ReductionGrid grid;
  Indexer kept;
  Indexer reduced;
};

void LaunchReduce(const Operands& operands, const AxesReduction& axes, Reduction reduction);
void LaunchCumSum(const Operands& operands, AxisView view, bool exclusive, bool reverse);
void LaunchTopIndices(const Operands& operands, AxisView view, int64_t k, bool largest);

}  // namespace partita::cuda
