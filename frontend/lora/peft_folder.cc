#include "frontend/lora/peft_folder.h"

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <utility>

#include "frontend/lora/linear_layers.h"
#include "frontend/lora/peft_config.h"
#include "io/draft_folder.h"
#include "io/file.h"
#include "io/slabs.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

// Its config and its weights, which must exist.
std::vector<std::string> FindFiles(const std::string& path) {
  std::vector<std::string> files = FilesOfAdapter(path);
  std::error_code ignored;
  if (!fs::exists(fs::symlink_status(files[0], ignored))) {
    throw InputError("`adapter` {}: {}; name the folder that PEFT or `save` wrote", path,
                     fs::is_directory(path, ignored) ? fmt::format("has no {}", kAdapterConfigFile)
                                                     : "is not a folder");
  }
  const fs::path pickled = fs::path(files[1]).replace_extension(".bin");
  if (!fs::exists(files[1], ignored) && fs::exists(pickled, ignored)) {
    throw InputError(
        "{}: partita reads only {}; save the adapter again with PEFT's save_pretrained",
        pickled.string(), kAdapterWeightsFile);
  }
  return files;
}

// Takes the tensors of one file as the config's layers ask for them.
class AdapterFile {
 public:
  explicit AdapterFile(std::string path) : path_(std::move(path)), left_(ReadSafetensors(path_)) {}

  bool Has(const std::string& name) const { return left_.contains(name); }

  StoredArray Take(const std::string& name, const Shape& shape) {
    const auto entry = left_.extract(name);
    if (entry.empty()) {
      throw InputError("{}: lacks '{}', though its config adapts that layer. Is it this model's?",
                       path_, name);
    }
    const StoredArray& stored = entry.mapped();
    if (stored.shape != shape || !IsFloat(stored.dtype)) {
      throw InputError("{}: '{}' is {}, but its config and the model need floats of shape {}",
                       path_, name, ToString(TensorType{stored.dtype, stored.shape}),
                       ToString(shape));
    }
    return stored;
  }

  // PEFT also adapts a vision tower whose layers have the same names, and text leaves their B at
  // zero. Returns how many of those it has dropped.
  int DropIdleAdapters() {
    constexpr std::string_view kUp = ".lora_B.weight";
    int dropped = 0;
    for (const auto& [name, stored] : StoredArrays(left_)) {
      if (!name.ends_with(kUp) || !IsZero(stored)) continue;
      left_.erase(name);
      left_.erase(name.substr(0, name.size() - kUp.size()) + ".lora_A.weight");
      ++dropped;
    }
    return dropped;
  }

  void RequireAllTaken() const {
    if (left_.empty()) return;
    throw InputError(
        "{}: holds {}, but partita follows only adapters of the model's linear layers that the "
        "config targets",
        path_, ListNames(left_));
  }

 private:
  static bool IsZero(const StoredArray& stored) {
    return std::ranges::all_of(SlabsOf(stored.shape), [&](const Shard& slab) {
      return std::ranges::all_of(ReadShard(stored, slab).ToDoubles(),
                                 [](double value) { return value == 0; });
    });
  }

  const std::string path_;
  StoredArrays left_;
};

}  // namespace

std::vector<std::string> FilesOfAdapter(const std::string& path) {
  const fs::path name = fs::path(path).filename();
  const fs::path folder =
      name == kAdapterConfigFile || name == kAdapterWeightsFile ? FolderOf(path) : path;
  return {(folder / kAdapterConfigFile).string(), (folder / kAdapterWeightsFile).string()};
}

Adapters ReadPeftFolder(const std::string& path, const Model& model,
                        std::vector<std::string>& warnings) {
  const std::vector<std::string> files = FindFiles(path);
  const lora::PeftConfig config = lora::ReadPeftConfig(files[0], model);
  AdapterFile file(files[1]);
  Adapters adapters{.dropout = config.dropout, .rank_stabilized = config.rank_stabilized};
  for (const LinearLayer& layer : lora::FindLinearLayers(model)) {
    // Older versions of transformers named each module as its files still do.
    const std::string older = lora::ModuleOfWeight(layer.weight);
    const std::string& module = file.Has(PeftName(older, "lora_A")) ? older : layer.module;
    if (!config.targets(module, layer.is_adapted_by_default)) continue;
    const Adapter& adapter =
        adapters.all.emplace_back(layer, config.rank_of(module), config.alpha_of(module));
    adapters.stored[adapter.DownName()] =
        file.Take(PeftName(module, "lora_A"), {adapter.rank, layer.inputs});
    adapters.stored[adapter.UpName()] =
        file.Take(PeftName(module, "lora_B"), {layer.outputs, adapter.rank});
    if (const std::string copy = PeftName(module, "base_layer"); file.Has(copy)) {
      adapters.stored_base[layer.weight] =
          file.Take(copy, layer.has_inputs_first ? Shape{layer.inputs, layer.outputs}
                                                 : Shape{layer.outputs, layer.inputs});
    }
  }
  if (adapters.all.empty())
    throw InputError("{}: \"target_modules\" names no linear layer of {}", files[0], model.path);
  if (const int dropped = file.DropIdleAdapters(); dropped > 0) {
    warnings.push_back(
        fmt::format("{}: {} of its adapters are zero and have no layer here, so "
                    "they are left out",
                    files[1], dropped));
  }
  file.RequireAllTaken();
  return adapters;
}

std::vector<SavedTensor> AdaptersToSave(const Adapters& adapters, DType dtype,
                                        const WeightReader& weights) {
  std::vector<SavedTensor> tensors;
  for (const Adapter& adapter : adapters.all) {
    tensors.push_back(
        TensorToSave(adapter.DownName(), {dtype, {adapter.rank, adapter.layer.inputs}}, weights));
    tensors.push_back(
        TensorToSave(adapter.UpName(), {dtype, {adapter.layer.outputs, adapter.rank}}, weights));
  }
  return tensors;
}

void WritePeftFolder(const std::string& folder, const Adapters& adapters,
                     const std::string& base_path, const std::vector<SavedTensor>& tensors) {
  const DraftFolder draft(folder);
  WriteFileAtomically(draft.PathOf(kAdapterConfigFile), lora::PeftConfigText(adapters, base_path));
  WriteTensors(draft.PathOf(kAdapterWeightsFile), tensors);
  draft.Publish(kAdapterWeightsFile);
  draft.Publish(kAdapterConfigFile);
}

}  // namespace partita
