#include "frontend/hf/folder_weights.h"

#include <filesystem>
#include <utility>

#include "frontend/weight_files.h"
#include "io/glob.h"

namespace partita::hf {
namespace {

namespace fs = std::filesystem;

bool HoldsWeights(const std::string& path, const Model& model) {
  try {
    return !LocateWeights(WantedWeights(model), ReadSafetensors(path), path).empty();
  } catch (const InputError&) {
    return false;
  }
}

// Weights under other names must not pass for none, as the model would then start afresh.
void ReportOtherFiles(const fs::path& folder, Model& model) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string path = entry.path();
    if (MatchesAnyGlob({"pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack",
                        "consolidated*.pth", "model-*-of-*.safetensors"},
                       entry.path().filename())) {
      throw InputError(
          "{}: looks like weights, but the folder has no model.safetensors or "
          "model.safetensors.index.json; save the model again with transformers' "
          "save_pretrained, or pass --weights",
          path);
    }
    if (HasExtension(path, ".safetensors") && HoldsWeights(path, model)) {
      model.warnings.push_back(
          fmt::format("{}: is used only with --weights, or if named model.safetensors", path));
    }
  }
}

// Tables that older versions of transformers saved, and that the graph computes.
bool IsBuffer(const std::string& name) {
  return MatchesAnyGlob({"*.attn.bias", "*.attn.masked_bias", "*rotary_emb.inv_freq"}, name);
}

bool StartAlike(const StoredArray& a, const StoredArray& b) {
  if (a.shape != b.shape) return false;
  Shard first_row = Shard::Whole(a.shape);
  first_row.dims[0][0].size = 1;
  return ReadShard(a, first_row).ToDoubles() == ReadShard(b, first_row).ToDoubles();
}

// The file's tensors that are no parameter, nor a second copy of a tied one.
StoredArrays Unused(StoredArrays arrays, const std::vector<WantedWeight>& wanted,
                    const StoredArrays& located) {
  for (const WantedWeight& weight : wanted) {
    const StoredArray& used = located.at(weight.names[0]);
    arrays.erase(used.name);
    for (const std::string& name : weight.names) {
      if (arrays.contains(name) && StartAlike(used, arrays[name])) arrays.erase(name);
    }
  }
  std::erase_if(arrays, [](const auto& entry) { return IsBuffer(entry.first); });
  return arrays;
}

}  // namespace

void AttachFolderWeights(const std::string& config_path, Model& model) {
  const fs::path folder =
      fs::path(config_path).has_parent_path() ? fs::path(config_path).parent_path() : ".";
  try {
    const std::optional<std::string> file = FindWeightsFile(folder);
    if (!file) return ReportOtherFiles(folder, model);
    const std::vector<WantedWeight> wanted = WantedWeights(model);
    const StoredArrays arrays = ReadWeightsFile(*file);
    StoredArrays located = LocateWeights(wanted, arrays, *file);
    if (const StoredArrays unused = Unused(arrays, wanted, located); !unused.empty()) {
      model.warnings.push_back(fmt::format("{}: the model that {} describes does not use {}", *file,
                                           config_path, ListNames(unused)));
    }
    model.weights = ReaderOf(std::move(located));
  } catch (const InputError& error) {
    model.weights = [error](const std::string&, const Shard&) -> Array { throw error; };
  }
}

}  // namespace partita::hf
