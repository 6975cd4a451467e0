#include "runtime/checkpoint/tiling.h"

#include <algorithm>
#include <set>
#include <utility>

namespace partita {

void AddTile(const Shard& shard, int file, Tiling& tiling) {
  const bool is_first = tiling.tiles().empty();
  Tiling::Tile& tile = *tiling.add_tiles();
  tile.set_file(file);
  for (int dim = 0; dim < std::ssize(shard.dims); ++dim) {
    for (const Span& span : shard.dims[dim]) {
      tile.add_begin(span.begin);
      tile.add_size(span.size);
      if (!is_first) continue;
      Tiling::Factor& factor = *tiling.add_factors();
      factor.set_dim(dim);
      factor.set_extent(span.extent);
    }
  }
}

Shard ShardOfTile(const Tiling& tiling, const Tiling::Tile& tile, int rank) {
  Shard shard{std::vector<std::vector<Span>>(rank)};
  for (int f = 0; f < tiling.factors_size(); ++f) {
    shard.dims[tiling.factors(f).dim()].push_back(
        {tiling.factors(f).extent(), tile.begin(f), tile.size(f)});
  }
  return shard;
}

bool IsSound(const Tiling& tiling, int files) {
  return std::ranges::all_of(tiling.tiles(), [&](const Tiling::Tile& tile) {
    const int factors = tiling.factors_size();
    bool sound = tile.file() >= 0 && tile.file() < files && tile.begin_size() == factors &&
                 tile.size_size() == factors;
    for (int f = 0; sound && f < factors; ++f) {
      const int64_t extent = tiling.factors(f).extent();
      sound = tile.begin(f) >= 0 && tile.begin(f) < extent && tile.size(f) > 0 &&
              tile.size(f) <= extent - tile.begin(f);
    }
    return sound;
  });
}

bool IsGrid(const Tiling& tiling) {
  for (int f = 0; f < tiling.factors_size(); ++f) {
    std::set<std::pair<int64_t, int64_t>> spans;
    for (const Tiling::Tile& tile : tiling.tiles())
      spans.emplace(tile.begin(f), tile.begin(f) + tile.size(f));
    const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
    if (std::ranges::adjacent_find(spans, overlap) != spans.end()) return false;
  }
  std::set<Shape> corners;
  for (const Tiling::Tile& tile : tiling.tiles())
    corners.emplace(tile.begin().begin(), tile.begin().end());
  return std::ssize(corners) == tiling.tiles_size();
}

bool IsFor(const Tiling& tiling, const Shape& shape) {
  if (tiling.tiles().empty()) return std::ranges::count(shape, 0) > 0;
  Shape rest = shape;
  for (const Tiling::Factor& factor : tiling.factors()) {
    if (factor.dim() < 0 || factor.dim() >= std::ssize(rest) || factor.extent() <= 0 ||
        rest[factor.dim()] % factor.extent() != 0) {
      return false;
    }
    rest[factor.dim()] /= factor.extent();
  }
  return rest == Shape(rest.size(), 1);
}

}  // namespace partita
