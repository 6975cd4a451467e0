#include "frontend/weight_files.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "frontend/weights.h"
#include "io/array_reader.h"
#include "io/json.h"

namespace partita {
namespace {

constexpr int64_t kMaxIndexBytes = 100'000'000;

StoredArrays ReadIndex(const std::string& path) {
  const nlohmann::json index = ParseJsonObject(ReadTextFile(path, kMaxIndexBytes), path);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    throw InputError("{}: has no \"weight_map\"; name a safetensors file or an index of them",
                     path);
  }
  std::map<std::string, StoredArrays> files;
  StoredArrays arrays;
  for (const auto& [name, file_name] : index["weight_map"].items()) {
    if (!file_name.is_string()) {
      throw InputError("{}: maps tensor '{}' to {}, not to a file's name", path, name,
                       Describe(file_name));
    }
    const std::string file = PathBeside(path, file_name.get<std::string>());
    if (!files.contains(file)) files[file] = ReadSafetensors(file);
    if (!files[file].contains(name)) {
      throw InputError("{}: lacks tensor '{}', which {} places there; copy the folder again", file,
                       name, path);
    }
    arrays[name] = files[file][name];
  }
  return arrays;
}

}  // namespace

std::optional<std::string> FindWeightsFile(const std::string& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    // A broken link counts, so that it is reported rather than passed over.
    std::error_code ignored;
    if (std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) return path;
  }
  return std::nullopt;
}

StoredArrays ReadWeightsFile(const std::string& path) {
  return HasExtension(path, ".json") ? ReadIndex(path) : ReadSafetensors(path);
}

std::vector<WantedWeight> WantedWeights(const Model& model) {
  std::vector<WantedWeight> wanted;
  for (const TensorId id : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = model.graph.tensors[id];
    const auto aliases = model.aliases.find(parameter.name);
    wanted.push_back({{parameter.name}, parameter.shape});
    if (aliases != model.aliases.end()) {
      std::ranges::copy(aliases->second, std::back_inserter(wanted.back().names));
    }
  }
  return wanted;
}

StoredArrays LocateWeights(const std::vector<WantedWeight>& wanted, const StoredArrays& arrays,
                           const std::string& path) {
  StoredArrays located;
  for (const auto& [names, shape] : wanted) {
    const auto name =
        std::ranges::find_if(names, [&](const auto& name) { return arrays.contains(name); });
    if (name == names.end()) {
      throw InputError("{}: lacks the model's tensor '{}'; it holds {}. Are they this model's?",
                       path, names[0], ListNames(arrays));
    }
    const StoredArray& array = arrays.at(*name);
    if (array.shape != shape || !IsFloat(array.dtype)) {
      throw InputError(
          "{}: tensor '{}' is {}, but the model needs floats of shape {}; use this model's weights",
          array.path, *name, ToString(TensorType{array.dtype, array.shape}), ToString(shape));
    }
    located[names[0]] = array;
  }
  return located;
}

WeightReader ReaderOf(StoredArrays located) {
  return [located = std::move(located), reader = std::make_shared<ArrayReader>()](
             const std::string& name, const Shard& shard) {
    return reader->Read(located.at(name), shard);
  };
}

WeightReader SafetensorsWeights(const std::string& path, const Model& model) {
  const std::string file = FindWeightsFile(path).value_or(path);
  return ReaderOf(LocateWeights(WantedWeights(model), ReadWeightsFile(file), file));
}

}  // namespace partita
