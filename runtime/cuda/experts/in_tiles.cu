// Grouped products with a block for each tile that the groups could have. Most of those exist, and
// the blocks of the others end at once.

#include "runtime/cuda/experts/grouped_product.h"
#include "runtime/cuda/experts/tiles.cuh"
#include "runtime/cuda/kernels/head_tiles.cuh"

namespace partita::cuda {
namespace {

__host__ __device__ int TilesOver(int lines) { return (lines + kTileSide - 1) / kTileSide; }

// A band is a row of a group's tiles. Bands are numbered so that a group's first follows from its
// first row alone, which leaves at most one spare band after each group.
__device__ int FirstBandOf(const GroupedProduct& product, int group) {
  return product.sums_rows() ? group * TilesOver(product.sizes.m)
                             : product.starts[group] / kTileSide + group;
}

int64_t MostBands(const GroupedProduct& product) {
  return product.sums_rows() ? int64_t{product.groups} * TilesOver(product.sizes.m)
                             : product.sizes.m / kTileSide + product.groups;
}

__device__ int GroupOfBand(const GroupedProduct& product, int band) {
  int group = 0;
  for (int end = product.groups; end - group > 1;) {
    const int middle = (group + end) / 2;
    (FirstBandOf(product, middle) <= band ? group : end) = middle;
  }
  return group;
}

// Of a result, from the tile's corner on.
struct TilePlace {
  int64_t offset;
  int rows;
  int columns;
  int pitch;
};

template <typename Result, typename Sums>
__device__ void StoreTile(const Sums& sums, const TilePlace& place, const void* addends,
                          void* results) {
  using Pair = Pack<Result, 2>;
  const auto* addend = static_cast<const Result*>(addends);
  auto* result = static_cast<Result*>(results);
  sums.ForEachPair([&](int row, int column, float first, float second) {
    if (row >= place.rows || column >= place.columns) return;
    const int64_t at = place.offset + int64_t{row} * place.pitch + column;
    const bool has_second = column + 1 < place.columns;
    if (addend != nullptr) {
      first += static_cast<float>(addend[at]);
      if (has_second) second += static_cast<float>(addend[at + 1]);
    }
    const Pair pair = {{static_cast<Result>(first), static_cast<Result>(second)}};
    if (place.pitch % 2 == 0) {
      *reinterpret_cast<Pair*>(result + at) = pair;
    } else {
      result[at] = pair.elements[0];
      if (has_second) result[at + 1] = pair.elements[1];
    }
  });
}

template <typename T, GroupForm kForm>
__device__ void MultiplyTile(const GroupedProduct& product, int band, int first_column) {
  constexpr bool kSumsRows = kForm == GroupForm::kOfTranspose;
  constexpr bool kRightAlongDepth = kForm == GroupForm::kByTranspose;
  struct Stage {
    TilePanel<T, !kSumsRows> left;
    TilePanel<T, kRightAlongDepth> right;
  };
  __shared__ Stage stages[2];

  const int g = GroupOfBand(product, band);
  const Group group = product.GroupAt(g);
  const int64_t first_row = (band - FirstBandOf(product, g)) * kTileSide;
  const TilePlace place = {group.d + first_row * group.sizes.n + first_column,
                           static_cast<int>(group.sizes.m - first_row),
                           group.sizes.n - first_column, group.sizes.n};
  if (place.rows <= 0) return;
  const TileFactor<T> left = {static_cast<const T*>(product.a.data) + group.a +
                                  first_row * (kSumsRows ? 1 : product.a_pitch()),
                              place.rows, group.sizes.k, product.a_pitch()};
  const TileFactor<T> right = {
      static_cast<const T*>(product.b) + group.b +
          int64_t{first_column} * (kRightAlongDepth ? product.b_pitch() : 1),
      place.columns, group.sizes.k, product.b_pitch()};

  constexpr int kDepth = TilePanel<T, true>::kDepth;
  TileSums<T, !kSumsRows, kRightAlongDepth> sums;
  const bool has_sums = sums.FirstRow() < place.rows && sums.FirstColumn() < place.columns;
  ForEachStep((group.sizes.k + kDepth - 1) / kDepth, stages,
              [&](int step, Stage& stage) {
                stage.left.StartFetch(left, step);
                stage.right.StartFetch(right, step);
              },
              [&](int, const Stage& stage) {
                if (has_sums) sums.Add(stage.left, stage.right);
              });
  if (kForm != GroupForm::kByTranspose && sizeof(T) < sizeof(float) &&
      product.d.dtype == DType::kFloat32)
    return StoreTile<float>(sums, place, product.addend, product.d.data);
  StoreTile<T>(sums, place, product.addend, product.d.data);
}

template <typename T, GroupForm kForm>
void MultiplyTiles(cudaStream_t stream, const GroupedProduct& product) {
  const int across = TilesOver(product.sizes.n);
  LaunchTeams<kBlockSize, /*kResident=*/2>(
      stream, MostBands(product) * across, [=] __device__(int64_t tile) {
        MultiplyTile<T, kForm>(product, tile / across, tile % across * kTileSide);
      });
}

template <typename T>
void MultiplyTilesOf(cudaStream_t stream, const GroupedProduct& product) {
  using enum GroupForm;
  if (product.form == kByTranspose) return MultiplyTiles<T, kByTranspose>(stream, product);
  if (product.form == kPlain) return MultiplyTiles<T, kPlain>(stream, product);
  MultiplyTiles<T, kOfTranspose>(stream, product);
}

}  // namespace

void LaunchGroupsInTiles(cudaStream_t stream, const GroupedProduct& product) {
  if (product.a.dtype == DType::kBFloat16) return MultiplyTilesOf<__nv_bfloat16>(stream, product);
  if (product.a.dtype == DType::kFloat16) return MultiplyTilesOf<__half>(stream, product);
  MultiplyTilesOf<float>(stream, product);
}

}  // namespace partita::cuda
