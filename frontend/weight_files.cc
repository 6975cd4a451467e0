#include "frontend/weight_files.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "frontend/same_values.h"
#include "frontend/weights.h"
#include "io/array_reader.h"
#include "io/json.h"
#include "io/slabs.h"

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

// Only one of the tensors that the model ties is read.
void RequireTiesHold(const Model& model, const StoredArrays& arrays, const StoredArrays& located) {
  const auto differs = [&](const std::string& parameter, const std::string& other,
                           bool transposed) {
    return located.contains(parameter) && arrays.contains(other) &&
           located.at(parameter).name != other &&
           !HoldTheSame(LazyTensorOf(located.at(parameter)), LazyTensorOf(arrays.at(other)),
                        transposed);
  };
  const auto refuse = [&](const std::string& parameter, const std::string& other,
                          const char* remedy) {
    throw InputError("{}: '{}' differs from '{}', to which {} ties it; {}", arrays.at(other).path,
                     other, located.at(parameter).name, model.path, remedy);
  };
  for (const auto& [parameter, aliases] : model.aliases) {
    for (const std::string& alias : aliases) {
      if (differs(parameter, alias, false))
        refuse(parameter, alias, "leave one out, or set \"tie_word_embeddings\" to false");
    }
  }
  for (const auto& [name, copy] : model.copies) {
    if (differs(copy.original, name, copy.transposed))
      refuse(copy.original, name, "pass `as-exported` to keep them apart");
  }
}

}  // namespace

std::string FolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder;
}

std::optional<std::string> FindWeightsFile(const std::string& folder) {
  for (const char* name : {kWeightsFile, kIndexFile}) {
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

SavedTensor TensorToSave(const std::string& name, const TensorType& type,
                         const WeightReader& weights) {
  const auto read = [name, &weights](const Shard& slab) { return weights(name, slab); };
  return {name, type.dtype, {type.shape, read}};
}

std::vector<SavedTensor> ParametersToSave(const Model& model, DType dtype,
                                          const WeightReader& weights) {
  std::vector<SavedTensor> tensors;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = model.graph.tensors[t];
    tensors.push_back(TensorToSave(parameter.name, {dtype, parameter.shape}, weights));
  }
  return tensors;
}

void WriteTensors(const std::string& path, const std::vector<SavedTensor>& tensors) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, dtype, values] : tensors) entries.push_back({name, dtype, values.shape});
  SafetensorsWriter writer(path, entries, {{"format", "pt"}});
  for (const auto& [name, dtype, values] : tensors) {
    for (const Shard& slab : SlabsOf(values.shape)) writer.Append(name, values.read(slab));
  }
  writer.Commit();
}

WeightReader SafetensorsWeights(const std::string& path, const Model& model) {
  const std::string file = FindWeightsFile(path).value_or(path);
  const StoredArrays arrays = ReadWeightsFile(file);
  StoredArrays located = LocateWeights(WantedWeights(model), arrays, file);
  RequireTiesHold(model, arrays, located);
  return ReaderOf(std::move(located));
}

}  // namespace partita
