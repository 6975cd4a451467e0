#include "runtime/checkpoint/reader.h"

#include <algorithm>
#include <utility>

#include "runtime/checkpoint/checksums.h"
#include "runtime/checkpoint/tiling.h"
#include "runtime/shard_overlap.h"

namespace partita {

CheckpointReader::CheckpointReader(std::string folder)
    : folder_(std::move(folder)), manifest_(ReadManifest(folder_)) {
  for (int p = 0; p < manifest_.parameters_size(); ++p)
    parameters_[manifest_.parameters(p).name()] = p;
}

Array CheckpointReader::Read(const std::string& parameter, int slot, const Shard& shard,
                             DType dtype) {
  const Tiling& tiling =
      manifest_.tilings(manifest_.parameters(parameters_.at(parameter)).tiling());
  const std::string name = StoredName(parameter, slot);
  Array values(dtype, shard.LocalShape());
  int64_t count = 0;
  try {
    for (const Tiling::Tile& tile : tiling.tiles()) {
      count += CopyCommon(
          ShardOfTile(tiling, tile, shard.dims.size()),
          [&](const Shard& box) { return ReadBox(tile.file(), name, box); }, shard, values);
    }
  } catch (const InputError& error) {
    throw DamagedCheckpoint(error.what());
  }
  if (count != values.size())
    throw DamagedCheckpoint(fmt::format("{}: its tiles do not make up {:?}", folder_, name));
  return values;
}

Array CheckpointReader::ReadBox(int file, const std::string& name, const Shard& box) {
  OpenFile& open = Open(file);
  const auto stored = open.arrays.find(name);
  if (stored == open.arrays.end() || stored->second.shape != box.GlobalShape()) {
    throw InputError("{}: lacks a tensor {:?} of shape {}", PathOf(file), name,
                     ToString(box.GlobalShape()));
  }
  int64_t first = 0, last = 0;
  for (const Span& span : box.Spans()) {
    first = first * span.extent + span.begin;
    last = last * span.extent + span.begin + span.size - 1;
  }
  const int64_t offset = stored->second.offset, size = SizeOf(stored->second.dtype);
  Check(file, offset + first * size, offset + (last + 1) * size, open.checked);
  return ReadShard(stored->second, box);
}

CheckpointReader::OpenFile& CheckpointReader::Open(int file) {
  if (const auto known = files_.find(file); known != files_.end()) return known->second;
  const Manifest::File& record = manifest_.files(file);
  const int64_t bytes = InputFile(PathOf(file)).size();
  if (bytes != record.bytes())
    throw InputError("{}: has {} bytes, not {}", PathOf(file), bytes, record.bytes());
  OpenFile open{ReadSafetensors(PathOf(file)), std::vector<bool>(record.checksums_size())};
  int64_t header_end = bytes;
  for (const auto& [name, array] : open.arrays) header_end = std::min(header_end, array.offset);
  Check(file, 0, header_end, open.checked);
  return files_[file] = std::move(open);
}

void CheckpointReader::Check(int file, int64_t begin, int64_t end,
                             std::vector<bool>& checked) const {
  for (int64_t block = begin / kChecksumBlockBytes; block < CountChecksumBlocks(end); ++block) {
    if (checked[block]) continue;
    if (ChecksumOfBlock(InputFile(PathOf(file)), block) != manifest_.files(file).checksums(block)) {
      throw InputError("{}: the block at byte {} does not match its checksum", PathOf(file),
                       block * kChecksumBlockBytes);
    }
    checked[block] = true;
  }
}

}  // namespace partita
