#include "frontend/hf/import.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <utility>

#include "frontend/hf/config.h"
#include "frontend/hf/decoder_builder.h"
#include "frontend/hf/decoder_settings.h"
#include "frontend/hf/families.h"
#include "frontend/hf/folder_weights.h"
#include "frontend/trainable.h"
#include "frontend/weight_files.h"
#include "io/file.h"

namespace partita {
namespace {

std::string ConfigPath(const std::string& path) {
  std::string file = HuggingFaceConfigOf(path).value_or(path);
  std::error_code ignored;
  if (file != path && !std::filesystem::exists(file, ignored)) {
    if (std::filesystem::exists(std::filesystem::path(path) / kAdapterConfigFile, ignored)) {
      throw InputError("{}: holds only an adapter; name its base as the model, and it as `adapter`",
                       path);
    }
    throw InputError("{}: is a folder with no config.json; name a Hugging Face folder or ONNX file",
                     path);
  }
  return file;
}

const hf::Family& FamilyOf(const hf::Config& config) {
  const hf::Family* family = hf::FindFamily(config.Text("model_type", ""));
  if (!config.Has("model_type"))
    config.Refuse("model_type", "it must name a family of transformers");
  if (family == nullptr) {
    std::vector<std::string_view> types;
    for (const hf::Family& known : hf::Families()) types.push_back(known.model_type);
    config.RefuseAsLacking("model_type", fmt::format("partita builds {}", fmt::join(types, ", ")));
  }
  for (const std::string& architecture : config.Texts("architectures")) {
    if (std::ranges::count(family->architectures, architecture) > 0) continue;
    const std::string built = fmt::format("partita builds {}", family->architectures[0]);
    if (architecture.ends_with("ForCausalLM")) config.RefuseAsLacking("architectures", built);
    config.Refuse("architectures", built + "; export other heads to ONNX");
  }
  return *family;
}

void RefuseCommonSettings(const hf::Config& config) {
  constexpr const char* kExport = "partita does not build that, so export the model to ONNX";
  for (const char* key : {"add_cross_attention", "is_encoder_decoder"}) {
    if (config.Flag(key, false)) config.Refuse(key, kExport);
  }
  if (!config.Flag("is_causal", true)) config.Refuse("is_causal", kExport);
  if (config.Has("pruned_heads")) config.Refuse("pruned_heads", kExport);
  hf::RequireKnownQuantization(config);
  if (config.Has("per_layer_config")) config.RefuseAsLacking("per_layer_config");
}

// Says which layer is the head. Beside a vision tower, transformers' modules have the other prefix.
void NoteLinearLayers(const hf::TensorNames& names, Model& model) {
  constexpr std::string_view kEnding = ".weight";
  for (const auto& [name, aliases] : model.aliases) {
    if (names.vision.empty() || !name.ends_with(kEnding)) continue;
    model.linear_layers[name] = {aliases[0].substr(0, aliases[0].size() - kEnding.size())};
  }
  const LinearLayerNote head{"lm_head", /*is_adapted_by_default=*/false};
  model.linear_layers[kHeadWeight] = head;
  for (const auto& [name, aliases] : model.aliases) {
    if (std::ranges::count(aliases, kHeadWeight) > 0) model.linear_layers[name] = head;
  }
}

}  // namespace

std::optional<std::string> HuggingFaceConfigOf(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored))
    return std::filesystem::path(path) / kConfigFile;
  const std::filesystem::path beside = std::filesystem::path(path).replace_filename(kConfigFile);
  if (std::filesystem::path(path).filename() == kConvertedFile &&
      std::filesystem::exists(beside, ignored))
    return beside;
  return HasExtension(path, ".json") ? std::optional(path) : std::nullopt;
}

Model LoadHuggingFace(const std::string& path, const ModelOptions& options) {
  const hf::Config config(ConfigPath(path));
  hf::RequireKnownQuantization(config);
  const hf::Family& family = FamilyOf(config);
  RefuseCommonSettings(config);
  RefuseCommonSettings(hf::TextConfig(family, config));
  hf::DecoderBuilder builder(config, options, family.names);
  family.build(family, config, builder);
  Model model = std::move(builder).Finish();
  model.path = path;
  if (config.Has("auto_map")) {
    model.warnings.push_back(fmt::format(
        "{}: \"auto_map\" names the model's own code, which is not run; this is the standard {}",
        config.path(), family.architectures[0]));
  }
  hf::WarnOfAdapter(config.path(), options, model);
  NoteLinearLayers(family.names, model);
  ApplyFreezing(options, model);
  hf::AttachFolderWeights(config.path(), family.names, model);
  return model;
}

}  // namespace partita
