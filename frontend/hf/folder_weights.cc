#include "frontend/hf/folder_weights.h"

#include <algorithm>
#include <utility>

#include "frontend/hf/other_weights.h"
#include "frontend/same_values.h"
#include "frontend/weight_files.h"
#include "io/glob.h"

namespace partita::hf {
namespace {

// Tables that older versions of transformers saved, and that the graph computes.
bool IsBuffer(const std::string& name) {
  return MatchesAnyGlob({"*.attn.bias", "*.attn.masked_bias", "*rotary_emb.inv_freq"}, name);
}

// The file's tensors that are no parameter, nor a second copy of a tied one.
StoredArrays Unused(StoredArrays arrays, const std::vector<WantedWeight>& wanted) {
  for (const WantedWeight& weight : wanted) {
    for (const std::string& name : weight.names) arrays.erase(name);
  }
  std::erase_if(arrays, [](const auto& entry) { return IsBuffer(entry.first); });
  return arrays;
}

}  // namespace

bool StoresApart(const std::string& config_path, const std::string& weights,
                 const std::vector<std::string>& table_names,
                 const std::vector<std::string>& head_names) {
  if (weights == "random") return false;
  try {
    const std::string file =
        FindWeightsFile(weights.empty() ? FolderOf(config_path) : weights).value_or(weights);
    if (file.empty()) return false;
    const StoredArrays arrays = ReadWeightsFile(file);
    const auto is_stored = [&](const std::string& name) { return arrays.contains(name); };
    const auto table = std::ranges::find_if(table_names, is_stored);
    const auto head = std::ranges::find_if(head_names, is_stored);
    return table != table_names.end() && head != head_names.end() &&
           !HoldTheSame(LazyTensorOf(arrays.at(*table)), LazyTensorOf(arrays.at(*head)));
  } catch (const InputError&) {
    return false;  // It comes again when the weights are asked for.
  }
}

void AttachFolderWeights(const std::string& config_path, const TensorNames& names, Model& model) {
  try {
    const std::optional<std::string> file = FindWeightsFile(FolderOf(config_path));
    StoredArrays arrays = file ? ReadWeightsFile(*file) : StoredArrays();
    const auto is_vision = [&](const auto& entry) {
      return MatchesAnyGlob(names.vision, entry.first);
    };
    if (std::erase_if(arrays, is_vision) == 0 && !names.vision.empty()) {
      model.warnings.push_back(fmt::format(
          "{}: its folder has no weights for the vision tower, so a saved folder will have none",
          config_path));
    }
    if (!file) return RefuseOtherWeights(config_path, model);
    const std::vector<WantedWeight> wanted = WantedWeights(model);
    StoredArrays located = LocateWeights(wanted, arrays, *file);
    if (const StoredArrays unused = Unused(arrays, wanted); !unused.empty()) {
      model.warnings.push_back(fmt::format("{}: the model that {} describes does not use {}", *file,
                                           config_path, ListNames(unused)));
    }
    model.weights = ReaderOf(std::move(located));
  } catch (const InputError& error) {
    model.weights = [error](const std::string&, const Shard&) -> Array { throw error; };
  }
}

}  // namespace partita::hf
