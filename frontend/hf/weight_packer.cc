#include "frontend/hf/weight_packer.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "frontend/weight_files.h"
#include "io/glob.h"

namespace partita::hf {
namespace {

namespace fs = std::filesystem;

struct TensorToSave {
  std::string name;
  StoredArray stored;
  const InputFile* file;

  int64_t bytes() const { return NumElements(stored.shape) * SizeOf(stored.dtype); }
};

using ShardContents = std::vector<TensorToSave>;

// In order. A tensor that is too large has a shard to itself.
std::vector<ShardContents> CutIntoShards(const std::vector<TensorToSave>& tensors,
                                         int64_t most_bytes) {
  std::vector<ShardContents> shards;
  int64_t bytes = 0;
  for (const TensorToSave& tensor : tensors) {
    if (shards.empty() || bytes + tensor.bytes() > most_bytes) {
      shards.emplace_back();
      bytes = 0;
    }
    shards.back().push_back(tensor);
    bytes += tensor.bytes();
  }
  return shards;
}

void WriteShard(const std::string& path, const ShardContents& tensors) {
  constexpr int64_t kElementsAtOnce = 1 << 20;
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, stored, file] : tensors) {
    entries.push_back({name, stored.dtype, stored.shape});
  }
  SafetensorsWriter writer(path, entries, {{"format", "pt"}});
  for (const auto& [name, stored, file] : tensors) {
    const int64_t elements = NumElements(stored.shape);
    for (int64_t first = 0; first < elements; first += kElementsAtOnce) {
      const Array part(stored.dtype, {std::min(kElementsAtOnce, elements - first)});
      file->ReadAt(stored.offset + first * SizeOf(stored.dtype), part.data(), part.bytes());
      writer.Append(name, part);
    }
  }
  writer.Commit();
}

void WriteIndex(const std::string& path, const std::vector<ShardContents>& shards,
                const std::vector<std::string>& files) {
  nlohmann::json index;
  int64_t bytes = 0;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    for (const TensorToSave& tensor : shards[shard]) {
      index["weight_map"][tensor.name] = files[shard];
      bytes += tensor.bytes();
    }
  }
  index["metadata"]["total_size"] = bytes;
  WriteFileAtomically(path, index.dump(2) + "\n");
}

}  // namespace

WeightPacker::WeightPacker(const std::string& source_folder, const TensorNames& names,
                           int64_t most_shard_bytes)
    : names_(names), most_shard_bytes_(most_shard_bytes) {
  const std::optional<std::string> file = FindWeightsFile(source_folder);
  if (names.vision.empty() || !file) return;
  source_ = ReadWeightsFile(*file);
  for (const auto& [name, stored] : source_) {
    if (MatchesAnyGlob(names.vision, name) && !source_files_.contains(stored.path)) {
      source_files_[stored.path] = std::make_shared<const InputFile>(stored.path);
    }
  }
}

std::vector<std::string> WeightPacker::Pack(const std::string& parameters) const {
  const InputFile whole(parameters);
  std::vector<TensorToSave> tensors;
  for (const auto& [name, stored] : ReadSafetensors(parameters)) {
    tensors.push_back({SavedName(name), stored, &whole});
  }
  std::ranges::sort(tensors, {}, [](const TensorToSave& tensor) { return tensor.stored.offset; });
  for (const auto& [name, stored] : source_) {
    if (MatchesAnyGlob(names_.vision, name)) {
      tensors.push_back({name, stored, source_files_.at(stored.path).get()});
    }
  }
  const std::vector<ShardContents> shards = CutIntoShards(tensors, most_shard_bytes_);
  if (shards.size() <= 1) {
    if (!source_.empty()) WriteShard(parameters, tensors);
    return {kWeightsFile};
  }

  // The whole file shrinks from its end as the shards appear, so the disk needs room for one more.
  const fs::path folder = fs::path(parameters).parent_path();
  std::vector<std::string> files(shards.size());
  for (size_t shard = shards.size(); shard-- > 0;) {
    files[shard] = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    WriteShard(folder / files[shard], shards[shard]);
    const TensorToSave& first = shards[shard].front();
    if (first.file == &whole) fs::resize_file(parameters, first.stored.offset);
  }
  fs::remove(parameters);
  WriteIndex(folder / kIndexFile, shards, files);
  files.emplace_back(kIndexFile);
  return files;
}

std::string WeightPacker::SavedName(const std::string& name) const {
  const std::string other = name.starts_with(names_.prefix)
                                ? names_.other_prefix + name.substr(names_.prefix.size())
                                : names_.other_head.value_or(name);
  return source_.contains(other) ? other : name;
}

}  // namespace partita::hf
