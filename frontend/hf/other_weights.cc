#include "frontend/hf/other_weights.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <string_view>

#include "frontend/weight_files.h"
#include "frontend/weights.h"
#include "io/glob.h"

namespace partita::hf {
namespace {

namespace fs = std::filesystem;

bool HoldsWeightsOf(const Model& model, const std::string& path) {
  try {
    return HasExtension(path, ".safetensors") && SafetensorsWeights(path, model);
  } catch (const InputError&) {
    return false;
  }
}

bool HasTransformersName(const fs::path& path) {
  return MatchesAnyGlob({"pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack",
                         "consolidated*.pth", kShardFiles},
                        path.filename());
}

// As torch.save, pickle and llama.cpp write them. Any other .bin file may be tokens.
bool StartsAsWeights(const std::string& path) {
  const InputFile file(path);
  std::string start(std::min<int64_t>(file.size(), 4), '\0');
  file.ReadAt(0, start.data(), start.size());
  return std::ranges::any_of(std::array{"PK\x03\x04", "\x80\x02\x8a\x0a", "\x80\x04\x95",
                                        "\x80\x05\x95", "GGUF", "lmgg", "tjgg"},
                             [&](const char* magic) { return start.starts_with(magic); });
}

// Data and token files may share the folder.
bool LooksLikeWeights(const fs::path& path) {
  const auto ends_in = [&](std::string_view ending) { return HasExtension(path.string(), ending); };
  const std::string name = path.filename();
  if (name.starts_with('.') || name == kConvertedFile) return false;
  // What nanoGPT and transformers' Trainer leave beside their tokens and checkpoints.
  if (MatchesAnyGlob({"meta.pkl", "training_args.bin"}, name)) return false;
  if (HasTransformersName(path) ||
      MatchesAnyGlob({"*.index.json", "*.safetensors?*", "*.ckpt.*", "model.bin*", "*_model.bin*",
                      "*weights.bin"},
                     name) ||
      std::ranges::any_of(
          std::array{".ckpt",  ".distcp",    ".ggml",       ".gguf",     ".h5",     ".hdf5",
                     ".keras", ".llamafile", ".mlmodel",    ".msgpack",  ".nemo",   ".npz",
                     ".onnx",  ".ot",        ".pb",         ".pdparams", ".pickle", ".pkl",
                     ".pt",    ".pth",       ".safetensor", ".tar",      ".tflite"},
          ends_in)) {
    return true;
  }
  try {
    if (ends_in(".bin")) return StartsAsWeights(path);
    return ends_in(".safetensors") &&
           std::ranges::any_of(ReadSafetensors(path),
                               [](const auto& entry) { return entry.first.ends_with(".weight"); });
  } catch (const InputError&) {
    return true;
  }
}

// The folder, and those in it where the Hub, Trainer, DeepSpeed and Megatron keep weights. Others
// may hold what an earlier run from random weights has saved.
std::vector<fs::path> PlacesIn(const fs::path& folder) {
  std::vector<fs::path> places = {folder};
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.is_directory(error) &&
        MatchesAnyGlob({"original", "onnx", "checkpoint-*", "global_step*", "iter_*"},
                       entry.path().filename())) {
      places.push_back(entry.path());
    }
  }
  return places;
}

}  // namespace

void RefuseOtherWeights(const std::string& config_path, Model& model) {
  const fs::path folder = FolderOf(config_path);
  // A config under another name is a loose file, and what lies beside it is seldom its own.
  const bool is_model_folder = fs::path(config_path).filename() == kConfigFile;
  std::vector<fs::path> suspects;
  std::error_code error;
  for (const fs::path& place : PlacesIn(folder)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(place, error)) {
      if (entry.is_directory(error)) continue;
      const fs::path& path = entry.path();
      if (is_model_folder ? LooksLikeWeights(path) : HasTransformersName(path)) {
        suspects.push_back(path);
      } else if (!is_model_folder && HoldsWeightsOf(model, path)) {
        model.warnings.push_back(fmt::format("{}: is used only with `weights`", path.string()));
      }
    }
    if (!is_model_folder) break;
  }
  if (suspects.empty()) return;
  const std::string path = std::ranges::max(suspects, {}, [&](const fs::path& file) {
    const auto size = fs::file_size(file, error);
    return std::pair(error ? 0 : size, file);
  });
  throw InputError(
      "{}: looks like weights, but the folder has no model.safetensors or "
      "model.safetensors.index.json; {}. To start without weights, pass `weights=random`",
      path,
      HoldsWeightsOf(model, path)
          ? "rename it, or name it with `weights`"
          : "save the model again with transformers' save_pretrained, or pass `weights` with a "
            "safetensors file");
}

}  // namespace partita::hf
