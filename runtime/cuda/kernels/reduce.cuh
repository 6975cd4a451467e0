#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

template <typename T>
__device__ inline T IdentityOf(Reduction reduction) {
  if (reduction == Reduction::kSum) return 0;
  if constexpr (std::is_integral_v<T>) {
    return reduction == Reduction::kMax ? INT64_MIN : INT64_MAX;
  } else {
    return reduction == Reduction::kMax ? -INFINITY : INFINITY;
  }
}

struct StoreIn {
  Out out;

  template <typename T>
  __device__ void operator()(int64_t at, T value) const {
    Store(out, at, value);
  }
};

// Hands over [parts, results]. A part's lanes take every (parts * kLanes)th term.
template <typename T, int kLanes, typename Term, typename Taker>
struct ReduceParts {
  ReductionGrid grid;
  Reduction reduction;
  Term term;
  Taker take;

  __device__ void operator()(int64_t item) const {
    const int64_t result = item % grid.results;
    const int64_t part = item / grid.results;
    const int lane = Lane() % kLanes;
    T value = IdentityOf<T>(reduction);
    for (int64_t t = part * kLanes + lane; t < grid.terms; t += grid.parts * kLanes) {
      value = Combine<T>(reduction, value, term(result, t));
    }
    if constexpr (kLanes > 1) value = WarpReduce(reduction, value);
    if (lane == 0) take(item, value);
  }
};

template <typename T>
struct PartAsTerm {
  In parts;
  int64_t results;

  __device__ T operator()(int64_t result, int64_t part) const {
    return Load<T>(parts, part * results + result);
  }
};

template <typename T, typename Term, typename Taker>
void LaunchParts(cudaStream_t stream, const ReductionGrid& grid, Reduction reduction,
                 const Term& term, const Taker& take) {
  const int64_t items = grid.parts * grid.results;
  if (grid.warp_per_part) {
    WarpForEach(stream, items, ReduceParts<T, kWarpSize, Term, Taker>{grid, reduction, term, take});
  } else {
    ThreadForEach(stream, items, ReduceParts<T, 1, Term, Taker>{grid, reduction, term, take});
  }
}

// Calls take(r, the reduction over t of term(r, t)), in an order of terms that only `grid` decides.
template <typename T, typename Term, typename Taker>
void ReduceAndTake(cudaStream_t stream, const ReductionGrid& grid, Reduction reduction,
                   const Term& term, const Taker& take, void* workspace) {
  if (grid.parts == 1) return LaunchParts<T>(stream, grid, reduction, term, take);
  const DType wide = std::is_integral_v<T> ? DType::kInt64 : DType::kFloat64;
  LaunchParts<T>(stream, grid, reduction, term, StoreIn{{workspace, wide}});
  const ReductionGrid last = {grid.results, grid.parts, 1, true};
  const PartAsTerm<T> parts = {{workspace, wide}, grid.results};
  WarpForEach(stream, grid.results,
              ReduceParts<T, kWarpSize, PartAsTerm<T>, Taker>{last, reduction, parts, take});
}

// The same, into out[r].
template <typename T, typename Term>
void Reduce(cudaStream_t stream, const ReductionGrid& grid, Reduction reduction, const Term& term,
            Out out, void* workspace) {
  ReduceAndTake<T>(stream, grid, reduction, term, StoreIn{out}, workspace);
}

}  // namespace partita::cuda
