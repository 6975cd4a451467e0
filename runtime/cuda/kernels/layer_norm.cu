#include <algorithm>
#include <bit>

#include "runtime/cuda/kernels/column_sums.h"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/layer_norm.h"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

constexpr int kHeldPacks = 4;  // By each thread.
// On a multiprocessor, so that one block computes while the other waits for memory.
constexpr int kNormGradBlocks = 2;

// Makes the compiler widen these elements anew, rather than keep them in twice the registers.
template <typename P>
__device__ void KeepPacked(P (&packs)[kHeldPacks]) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (P& pack : packs) {
    uint4 bits;
    memcpy(&bits, &pack, sizeof(bits));
    asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
    memcpy(static_cast<void*>(&pack), &bits, sizeof(bits));
  }
#endif
}

// A thread's part of one row. Past the row's end, or past the last row, it holds zeroes.
template <typename P>
struct RowPart {
  // A block's teams take the rows of one group.
  __device__ RowPart(const HeldRows& rows, int64_t group) : team_size(rows.team_size) {
    const int64_t row = group * (kBlockSize / team_size) + threadIdx.x / team_size;
    member = threadIdx.x & (team_size - 1);
    packs = row < rows.rows ? rows.width / P::kSize : 0;
    start = row * packs;
  }

  __device__ int Column(int k) const { return k * team_size + member; }
  __device__ bool Has(int k) const { return Column(k) < packs; }
  __device__ P OfVector(const void* vector, int k) const {
    return LoadPackIf<P>(Has(k) && vector != nullptr, vector, Column(k));
  }
  __device__ void Read(const void* data, P (&held)[kHeldPacks]) const {
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      held[k] = LoadPackIf<P>(Has(k) && data != nullptr, data, start + Column(k));
    }
  }
  __device__ void Write(void* data, int k, const P& pack) const {
    static_cast<P*>(data)[start + Column(k)] = pack;
  }

  __device__ float Mean(const HeldRows& rows, const P (&x)[kHeldPacks]) const {
    if (rows.rms) return 0;
    float sum[1] = {};
#pragma unroll
    for (const P& pack : x) {
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) sum[0] += pack[e];
    }
    TeamSums(sum, team_size);
    return sum[0] / rows.width;
  }

  int team_size;
  int member;
  int packs;
  int64_t start;
};

template <typename P>
struct NormOfHeldRows {
  HeldRows rows;
  const void* x;
  const void* addend;  // With `sum`, or neither.
  const void* scale;
  const void* bias;
  void* sum;
  void* y;

  __device__ void operator()(int64_t group) const {
    const RowPart<P> part(rows, group);
    P held[kHeldPacks];
    P added[kHeldPacks];
    part.Read(x, held);
    part.Read(addend, added);
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      if (addend == nullptr || !part.Has(k)) continue;
      // The norm is of the rounded sum, which is what its gradient will read.
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) held[k].Set(e, held[k][e] + added[k][e]);
      part.Write(sum, k, held[k]);
    }

    const float mean = part.Mean(rows, held);
    float squares[1] = {};
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      if (!part.Has(k)) continue;
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) squares[0] += (held[k][e] - mean) * (held[k][e] - mean);
    }
    TeamSums(squares, rows.team_size);
    const float inverse_deviation = scalar::Rsqrt(squares[0] / rows.width + rows.epsilon);

#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      if (!part.Has(k)) continue;
      const P factors = part.OfVector(scale, k);
      const P shifts = part.OfVector(bias, k);
      P result;
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        result.Set(e, (held[k][e] - mean) * inverse_deviation * factors[e] + shifts[e]);
      }
      part.Write(y, k, result);
    }
  }
};

template <typename P>
struct NormGradOfHeldRows {
  using Sums = float[kHeldPacks][P::kSize];

  HeldRows rows;
  const void* dy;
  const void* x;
  const void* scale;
  const void* addend;  // Or null.
  void* dx;
  float* band_sums;  // [bands, 2, width]

  __device__ void operator()(int64_t band) const {
    Sums dscale = {};
    Sums dbias = {};
    const int teams = kBlockSize / rows.team_size;
    for (int64_t group = band; group * teams < rows.rows; group += rows.bands) {
      OneRow(RowPart<P>(rows, group), dscale, dbias);
    }
    StoreSums(dscale, band_sums + 2 * band * rows.width);
    StoreSums(dbias, band_sums + (2 * band + 1) * rows.width);
  }

  __device__ void OneRow(const RowPart<P>& part, Sums& dscale, Sums& dbias) const {
    P values[kHeldPacks];
    P slopes[kHeldPacks];
    part.Read(x, values);
    part.Read(dy, slopes);
    const float mean = part.Mean(rows, values);
    KeepPacked(values);
    // With d = x - mean and g = dy * scale, the sums of d * d, of g and of g * d.
    float sums[3] = {};
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      if (!part.Has(k)) continue;
      const P factors = part.OfVector(scale, k);
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        const float deviation = values[k][e] - mean;
        const float scaled = slopes[k][e] * factors[e];
        sums[0] += deviation * deviation;
        sums[1] += scaled;
        sums[2] += scaled * deviation;
      }
    }
    KeepPacked(values);
    KeepPacked(slopes);
    P added[kHeldPacks];
    part.Read(addend, added);
    TeamSums(sums, rows.team_size);
    const float inverse_deviation = scalar::Rsqrt(sums[0] / rows.width + rows.epsilon);
    const float along_constant = rows.rms ? 0.0F : sums[1] / rows.width;
    const float along_row = sums[2] * inverse_deviation / rows.width;

#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      if (!part.Has(k)) continue;
      const P factors = part.OfVector(scale, k);
      P result;
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        const float normalized = (values[k][e] - mean) * inverse_deviation;
        const float kept = slopes[k][e] * factors[e] - along_constant - along_row * normalized;
        result.Set(e, kept * inverse_deviation + added[k][e]);
        dscale[k][e] += slopes[k][e] * normalized;
        dbias[k][e] += slopes[k][e];
      }
      part.Write(dx, k, result);
    }
  }

  __device__ void StoreSums(const Sums& sums, float* totals) const {
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      AddUpTeams(sums[k], rows.team_size, [&](int column, float total) {
        const int at = k * rows.team_size * P::kSize + column;
        if (at < rows.width) totals[at] = total;
      });
    }
  }
};

int64_t GroupsOf(const HeldRows& rows) {
  return (rows.rows - 1) / (kBlockSize / rows.team_size) + 1;
}

}  // namespace

std::optional<HeldRows> HeldRows::For(int64_t rows, int64_t width, DType dtype,
                                      int multiprocessors) {
  const uint64_t packs = width / FullPackSize(dtype);
  if (width % FullPackSize(dtype) != 0 || packs > kHeldPacks * kBlockSize) return std::nullopt;
  HeldRows held = {rows, static_cast<int>(width),
                   static_cast<int>(std::bit_ceil((packs - 1) / kHeldPacks + 1))};
  held.bands = std::min<int64_t>(GroupsOf(held), kNormGradBlocks * multiprocessors);
  return held;
}

void LaunchHeldLayerNorm(const Operands& operands, const HeldRows& rows) {
  const In* in = operands.in;
  const int extra = rows.adds ? 1 : 0;
  WithFullPack(in[0].dtype, [&](auto pack) {
    BlockForEach(operands.stream, GroupsOf(rows),
                 NormOfHeldRows<decltype(pack)>{rows, in[0].data, rows.adds ? in[1].data : nullptr,
                                                in[1 + extra].data, in[2 + extra].data,
                                                operands.out[0].data, operands.out[extra].data});
  });
}

void LaunchHeldLayerNormGrad(const Operands& operands, const HeldRows& rows) {
  const In* in = operands.in;
  auto* band_sums = static_cast<float*>(operands.workspace);
  WithFullPack(in[0].dtype, [&](auto pack) {
    LaunchTeams<kBlockSize, kNormGradBlocks>(
        operands.stream, rows.bands,
        NormGradOfHeldRows<decltype(pack)>{rows, in[0].data, in[1].data, in[2].data, in[3].data,
                                           operands.out[0].data, band_sums});
  });
  LaunchAddBands(operands.stream, band_sums, rows.bands, rows.width, operands.out[1],
                 operands.out[2]);
}

}  // namespace partita::cuda
