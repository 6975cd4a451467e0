#include <algorithm>
#include <bit>

#include "runtime/cuda/kernels/column_sums.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

constexpr int kRowsInFlight = 4;

template <typename P>
struct SumBandOfColumns {
  ColumnSums plan;
  const void* x;
  Out out;  // [bands, outer, inner]

  __device__ void operator()(int64_t item) const {
    const AxisView& view = plan.view;
    const int64_t first_pack = item % plan.chunks * plan.team_size;
    const int64_t outer = item / plan.chunks % view.outer;
    const int64_t band = item / plan.chunks / view.outer;
    const int64_t packs = view.inner / P::kSize;
    const int64_t pack = first_pack + threadIdx.x % plan.team_size;
    const int teams = kBlockSize / plan.team_size;
    const int64_t stride = plan.bands * teams;
    float sums[P::kSize] = {};
    for (int64_t row = band * teams + threadIdx.x / plan.team_size;
         row < view.extent && pack < packs; row += kRowsInFlight * stride) {
      P terms[kRowsInFlight];
#pragma unroll
      for (int k = 0; k < kRowsInFlight; ++k) {
        const int64_t along = row + k * stride;
        terms[k] =
            LoadPackIf<P>(along < view.extent, x, (outer * view.extent + along) * packs + pack);
      }
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
#pragma unroll
        for (const P& term : terms) sums[e] += term[e];
      }
    }
    AddUpTeams(sums, plan.team_size, [&](int column, float total) {
      const int64_t inner = first_pack * P::kSize + column;
      if (inner < view.inner) Store(out, (band * view.outer + outer) * view.inner + inner, total);
    });
  }
};

}  // namespace

ColumnSums ColumnSums::For(AxisView view, DType dtype, int multiprocessors) {
  constexpr int64_t kBlocksOnEach = 4;
  const uint64_t packs = view.inner / FullPackSize(dtype);
  const uint64_t rounds = std::max<int64_t>(view.extent / kRowsInFlight, 1);
  // A warp reads along one row if that is long enough. Where rows are few, a team is wider.
  const int64_t teams = std::min(kBlockSize / std::min<uint64_t>(std::bit_ceil(packs), kWarpSize),
                                 std::bit_floor(rounds));
  const int team_size = kBlockSize / teams;
  const int64_t chunks = (packs - 1) / team_size + 1;
  const int64_t bands = kBlocksOnEach * multiprocessors / (chunks * view.outer);
  return {view, team_size, chunks, std::clamp<int64_t>(bands, 1, rounds / teams)};
}

void LaunchColumnSums(const Operands& operands, const ColumnSums& sums) {
  const Out first = sums.bands == 1 ? operands.out[0] : Out{operands.workspace, DType::kFloat32};
  WithFullPack(operands.in[0].dtype, [&](auto pack) {
    BlockForEach(operands.stream, sums.bands * sums.view.outer * sums.chunks,
                 SumBandOfColumns<decltype(pack)>{sums, operands.in[0].data, first});
  });
  if (sums.bands == 1) return;
  LaunchAddBands(operands.stream, static_cast<const float*>(operands.workspace), sums.bands,
                 sums.view.lines(), operands.out[0]);
}

void LaunchAddBands(cudaStream_t stream, const float* sums, int64_t bands, int64_t columns,
                    Out first, Out second) {
  constexpr int kTeamSize = 8;  // One sector of memory, which leaves many teams for the bands.
  const int64_t pitch = second.data == nullptr ? columns : 2 * columns;
  BlockForEach(stream, (pitch - 1) / kTeamSize + 1, [=] __device__(int64_t chunk) {
    const int64_t mine = chunk * kTeamSize + threadIdx.x % kTeamSize;
    float sum[1] = {};
    if (mine < pitch) {
      for (int64_t band = threadIdx.x / kTeamSize; band < bands; band += kBlockSize / kTeamSize) {
        sum[0] += sums[band * pitch + mine];
      }
    }
    AddUpTeams(sum, kTeamSize, [&](int column, float total) {
      const int64_t at = chunk * kTeamSize + column;
      if (at < columns) {
        Store(first, at, total);
      } else if (at < pitch) {
        Store(second, at - columns, total);
      }
    });
  });
}

}  // namespace partita::cuda
