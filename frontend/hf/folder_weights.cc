#include "frontend/hf/folder_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <utility>

#include "frontend/hf/other_weights.h"
#include "frontend/located_weights.h"
#include "frontend/same_values.h"
#include "frontend/stored_forms.h"
#include "frontend/weight_files.h"
#include "io/glob.h"

namespace partita::hf {
namespace {

// Tables that older versions of transformers saved, and that the graph computes; and the scales of
// activations in FP8.
bool IsBuffer(const std::string& name) {
  return MatchesAnyGlob(
      {"*.attn.bias", "*.attn.masked_bias", "*rotary_emb.inv_freq", "*activation_scale"}, name);
}

// The file's tensors that are no parameter, nor a second copy of a tied one.
StoredArrays Unused(StoredArrays arrays, const Model& model, const LocatedWeights& located) {
  for (const auto& [parameter, aliases] : model.aliases) {
    for (const std::string& alias : aliases) arrays.erase(alias);
  }
  std::erase_if(arrays, [&](const auto& entry) {
    return located.used.contains(entry.first) || IsBuffer(entry.first);
  });
  return arrays;
}

// Up to the first number, as in "model.layers.61.". The whole name if it has none.
std::string LayerOf(const std::string& name) {
  const size_t end = name.find('.', name.find_first_of("0123456789"));
  return end == std::string::npos ? name : name.substr(0, end + 1);
}

// Of many tensors, it names only the first of each layer.
std::string ListByLayer(const StoredArrays& arrays) {
  constexpr size_t kShown = 8;
  if (arrays.size() <= kShown) return ListNames(arrays);
  std::map<std::string, int64_t> counts;
  for (const auto& [name, array] : arrays) ++counts[LayerOf(name)];
  std::vector<std::string> shown;
  int64_t left = std::ssize(arrays);
  for (const auto& [layer, count] : counts) {
    if (shown.size() == kShown) break;
    shown.push_back(fmt::format("'{:.200}'", arrays.lower_bound(layer)->first));
    if (count > 1) shown.back() += fmt::format(" and {} more in '{:.200}*'", count - 1, layer);
    left -= count;
  }
  if (left > 0) shown.push_back(fmt::format("and {} more", left));
  return fmt::format("{}", fmt::join(shown, ", "));
}

// A save has the tensors that the folder has.
void PreferFoundForms(const LocatedWeights& located, Model& model) {
  if (!model.stored_forms) return;
  StoredForms stored = *model.stored_forms;
  for (const auto& [parameter, index] : located.forms) {
    std::vector<StoredForm>& forms = stored.parameters.at(parameter).forms;
    if (index > 0) std::swap(forms[0], forms[index]);
  }
  model.stored_forms = std::make_shared<const StoredForms>(std::move(stored));
}

// transformers may need them, as it does a vision tower, though no logit depends on them.
void CarryUnused(const std::string& config_path, const LocatedWeights& located,
                 StoredArrays& unused, Model& model) {
  const Config config(config_path);
  StoredForms stored = *model.stored_forms;
  stored.in_pieces = located.in_pieces;
  for (const auto& [name, tensor] : stored.in_pieces) {
    Shard row = Shard::Whole(tensor.shape);
    row.dims[0] = {{tensor.shape[0], 0, 1}};
    tensor.read(row);  // It opens the file, which a save may replace.
  }
  for (const auto& [name, array] : unused) {
    if (!PredictsFurtherTokens(config, name)) stored.carried[name] = array;
  }
  std::erase_if(unused, [&](const auto& entry) { return stored.carried.contains(entry.first); });
  if (!stored.carried.empty()) {
    model.warnings.push_back(
        fmt::format("{}: the model's logits do not depend on {}; those are saved as they are",
                    config_path, ListByLayer(stored.carried)));
  }
  model.stored_forms = std::make_shared<const StoredForms>(std::move(stored));
}

}  // namespace

void RequireKnownQuantization(const Config& config) {
  if (!config.Has("quantization_config")) return;
  const Config quantization = config.Section("quantization_config");
  const std::string method = quantization.Text("quant_method", "");
  if (method != "fp8" && method != "mxfp4") {
    quantization.Refuse("quant_method",
                        "partita widens only fp8 and mxfp4; use the unquantized model");
  }
}

bool PredictsFurtherTokens(const Config& config, const std::string& tensor) {
  if (!config.Has("num_hidden_layers") ||
      !(config.Has("num_nextn_predict_layers") || config.Has("num_mtp_layers"))) {
    return false;
  }
  return MatchesGlob(fmt::format("*layers.{}.*", config.Count("num_hidden_layers", 1)), tensor);
}

void WarnOfAdapter(const std::string& config_path, const ModelOptions& options, Model& model) {
  std::error_code ignored;
  const auto adapter = std::filesystem::path(FolderOf(config_path)) / kAdapterConfigFile;
  if (!options.lora.folder.empty() || !std::filesystem::exists(adapter, ignored)) return;
  model.warnings.push_back(fmt::format(
      "{}: transformers would add this adapter to the model, but partita does only with `adapter`",
      adapter.string()));
}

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
    const LocatedWeights located = LocateWeights(model, arrays, *file, config_path);
    const bool is_converted = !model.converted_graph.empty();
    // A model that is built here has untied what differs.
    if (is_converted) RequireTiesHold(model, arrays, located);
    StoredArrays unused = Unused(std::move(arrays), model, located);
    if (is_converted) CarryUnused(config_path, located, unused, model);
    if (!unused.empty()) {
      model.warnings.push_back(fmt::format(
          "{}: the model that {} describes does not use {}; those are neither trained nor saved",
          *file, config_path, ListByLayer(unused)));
    }
    PreferFoundForms(located, model);
    model.weights = located.reader;
  } catch (const InputError& error) {
    model.weights = [error](const std::string&, const Shard&) -> Array { throw error; };
  }
}

}  // namespace partita::hf
