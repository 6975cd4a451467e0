#include "frontend/weight_files.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "frontend/located_weights.h"
#include "frontend/same_values.h"
#include "frontend/stacked_rows.h"
#include "frontend/stored_forms.h"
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
    if (!files.contains(file)) files[file] = ReadSafetensors(file, /*allows_byte_floats=*/true);
    if (!files[file].contains(name)) {
      throw InputError("{}: lacks tensor '{}', which {} places there; copy the folder again", file,
                       name, path);
    }
    arrays[name] = files[file][name];
  }
  return arrays;
}

DType TypeToSave(const Model& model, const std::string& parameter, DType dtype) {
  if (!model.stored_forms) return dtype;
  const StoredForms& stored = *model.stored_forms;
  if (stored.integers.contains(parameter)) return stored.integers.at(parameter);
  return stored.never_half.contains(parameter) ? AccumulatorOf(dtype) : dtype;
}

// A tensor of the files that is made of parameters' rows.
struct Patchwork {
  std::string name;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  std::map<int64_t, Rows> runs;  // By where they start in it.

  // No logit depends on the rows between those. They are the folder's own, or else zeros.
  SavedTensor Joined(const StoredForms& stored) const {
    LazyTensor rest{runs.begin()->second.tensor.shape,
                    [](const Shard& shard) { return Array(DType::kFloat32, shard.LocalShape()); }};
    rest.shape[0] = rows;
    if (stored.in_pieces.contains(name)) rest = stored.in_pieces.at(name);
    std::vector<Rows> in_order;
    int64_t covered = 0;
    for (const auto& [first, run] : runs) {
      if (first < covered)
        throw InputError("'{}' cannot be saved, as two parameters hold its row {}", name, first);
      in_order.push_back({rest, covered, first - covered});
      in_order.push_back(run);
      covered = first + run.count;
    }
    in_order.push_back({rest, covered, rows - covered});
    return {name, dtype, StackedRows(std::move(in_order))};
  }
};

void AddPieces(const std::vector<StoredRows>& pieces, const SavedTensor& parameter,
               std::vector<Patchwork>& tensors) {
  int64_t row = 0;
  for (const StoredRows& piece : pieces) {
    auto tensor = std::ranges::find(tensors, piece.name, &Patchwork::name);
    if (tensor == tensors.end())
      tensor = tensors.insert(tensor, {piece.name, parameter.dtype, piece.total});
    tensor->runs[piece.first] = {parameter.values, row, piece.count};
    row += piece.count;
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
  return HasExtension(path, ".json") ? ReadIndex(path)
                                     : ReadSafetensors(path, /*allows_byte_floats=*/true);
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
  std::vector<Patchwork> patchworks;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = model.graph.tensors[t];
    const SavedTensor whole = TensorToSave(
        parameter.name, {TypeToSave(model, parameter.name, dtype), parameter.shape}, weights);
    const StoredForms::Parameter* stored = FormsOf(model, parameter.name);
    if (stored == nullptr) {
      tensors.push_back(whole);
      continue;
    }
    const StoredForm& form = stored->forms[0];
    if (!form.pieces.empty()) {
      AddPieces(form.pieces, whole, patchworks);
      continue;
    }
    int64_t index = 0;
    for (const std::string& name : form.TensorNames(parameter.shape))
      tensors.push_back({name, whole.dtype, TensorInForm(form, index++, whole.values)});
  }
  for (const Patchwork& tensor : patchworks) tensors.push_back(tensor.Joined(*model.stored_forms));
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
  const LocatedWeights located =
      LocateWeights(model, arrays, file, std::filesystem::path(FolderOf(file)) / kConfigFile);
  RequireTiesHold(model, arrays, located);
  return located.reader;
}

}  // namespace partita
