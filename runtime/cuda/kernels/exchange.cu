// Each member of an exchange has a block, which first counts its tokens and then, in a second
// launch, lists them after those of the members before it. There are no atomics.

#include "runtime/cuda/kernels/exchange.h"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

struct TokenRoute : RouteShape {
  // How many of a token's choices are of this member's experts, and the place of the first.
  __device__ int64_t ChoicesFor(int64_t member, int64_t token, int64_t& first) const {
    int64_t count = 0;
    for (int64_t i = (token + 1) * choices - 1; i >= token * choices; --i) {
      if (ids[i] < 0 || ids[i] >= experts || owners[ids[i]] != member) continue;
      first = i;
      ++count;
    }
    return count;
  }

  const int64_t* ids;
  const int64_t* owners;
  int64_t* sources;
  int64_t* places;
  int64_t* counts;
};

struct CountTokens : TokenRoute {
  __device__ void operator()(int64_t member) const {
    int64_t sums[2] = {};
    for (int64_t token = threadIdx.x, first = 0; token < tokens; token += kBlockSize) {
      const int64_t count = ChoicesFor(member, token, first);
      sums[0] += count > 0;
      sums[1] += count;
    }
    TeamSums(sums, kBlockSize);
    if (threadIdx.x < 2) counts[2 * member + threadIdx.x] = threadIdx.x == 0 ? sums[0] : sums[1];
  }
};

// Each thread has a run of tokens, and counts its copies before it lists them.
struct ListTokens : TokenRoute {
  __device__ void operator()(int64_t member) const {
    __shared__ int64_t of_threads[kBlockSize];
    const int thread = threadIdx.x;
    const int64_t run = (tokens + kBlockSize - 1) / kBlockSize;
    const int64_t end = scalar::Min((thread + 1) * run, tokens);
    int64_t own = 0, first = 0;
    for (int64_t token = thread * run; token < end; ++token)
      own += ChoicesFor(member, token, first) > 0;
    of_threads[thread] = own;
    __syncthreads();

    int64_t next = 0;
    for (int64_t earlier = 0; earlier < member; ++earlier) next += counts[2 * earlier];
    for (int other = 0; other < thread; ++other) next += of_threads[other];
    for (int64_t token = thread * run; token < end; ++token) {
      if (ChoicesFor(member, token, first) == 0) continue;
      places[first] = next;
      sources[next++] = token;
    }
    __syncthreads();
  }
};

template <typename P>
void GatherSumAs(const Operands& operands, const GatherSumShape shape) {
  const auto* rows = static_cast<const P*>(operands.in[0].data);
  const auto* places = static_cast<const int64_t*>(operands.in[1].data);
  auto* y = static_cast<P*>(operands.out[0].data);
  const int64_t packs = shape.width / P::kSize;
  ThreadForEach(operands.stream, shape.tokens * packs, [=] __device__(int64_t i) {
    float sums[P::kSize] = {};
#pragma unroll 4
    for (int64_t choice = 0; choice < shape.choices; ++choice) {
      const int64_t place = places[i / packs * shape.choices + choice];
      if (place < 0 || place >= shape.rows) continue;
      const P term = rows[place * packs + i % packs];
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) sums[e] += term[e];
    }
    P result;
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) result.Set(e, sums[e]);
    y[i] = result;
  });
}

void ClearRoute(cudaStream_t stream, const TokenRoute route) {
  ThreadForEach(stream, route.tokens * route.choices, [=] __device__(int64_t i) {
    route.places[i] = -1;
    if (i < route.rows) route.sources[i] = route.tokens;
  });
}

}  // namespace

void LaunchRouteTokens(const Operands& operands, const RouteShape& shape) {
  const auto input = [&](int i) { return static_cast<const int64_t*>(operands.in[i].data); };
  const auto output = [&](int i) { return static_cast<int64_t*>(operands.out[i].data); };
  const TokenRoute route{shape, input(0), input(1), output(0), output(1), output(2)};
  ClearRoute(operands.stream, route);
  BlockForEach(operands.stream, shape.members, CountTokens{route});
  BlockForEach(operands.stream, shape.members, ListTokens{route});
}

void LaunchGatherSum(const Operands& operands, const GatherSumShape& shape) {
  const DType dtype = operands.in[0].dtype;
  WithPack(dtype, PackSize(dtype, shape.width),
           [&](auto pack) { GatherSumAs<decltype(pack)>(operands, shape); });
}

}  // namespace partita::cuda
