#pragma once

#include "graph/shard.h"
#include "proto/checkpoint.pb.h"

namespace partita {

using Tiling = proto::Checkpoint::Tiling;

// Records that `file` holds the shard. All shards of one tiling must have the same factors.
void AddTile(const Shard& shard, int file, Tiling& tiling);
Shard ShardOfTile(const Tiling& tiling, const Tiling::Tile& tile, int rank);

// Whether its tiles lie within their factors, and in one of so many files.
bool IsSound(const Tiling& tiling, int files);
// Whether the tiles of a sound tiling are distinct cells of one grid, and so share no element.
bool IsGrid(const Tiling& tiling);
// Whether its factors make up this shape.
bool IsFor(const Tiling& tiling, const Shape& shape);

}  // namespace partita
