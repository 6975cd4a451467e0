#include "api/train/save_targets.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <utility>

#include "api/session/base_weights.h"
#include "frontend/hf/save.h"
#include "frontend/lora/merge.h"
#include "frontend/lora/peft_folder.h"
#include "frontend/onnx/save.h"
#include "io/draft_folder.h"
#include "io/file.h"
#include "io/file_identity.h"
#include "ops_info/step/balance.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

bool IsOnnx(const std::string& path) { return HasExtension(path, ".onnx"); }

bool Holds(const std::string& folder, const char* name) {
  std::error_code ignored;
  return fs::exists(fs::path(folder) / name, ignored);
}

bool NamesFolder(const std::string& path) {
  std::error_code ignored;
  const auto ends_in = [&](const char* extension) { return HasExtension(path, extension); };
  return std::ranges::none_of(std::array{".safetensors", ".onnx", ".bin", ".pt", ".pth"},
                              ends_in) &&
         (fs::is_directory(path, ignored) || !fs::exists(path, ignored));
}

// The weights must not be saved with a model that they were not trained in.
[[noreturn]] void RefuseChanged(const Model& model) {
  throw InputError("{}: has changed since the run read it; put it back", model.path);
}

// Reads the model again. Returns hashes of its constants' values, which its fingerprint leaves out.
std::vector<size_t> RequireSameModel(const Job& job) {
  ModelOptions options = job.options.model;
  if (job.model.adapters) options.freeze.clear();
  const Model model = job.options.load(options);
  if (model.fingerprint != BaseOf(job.model).fingerprint) RefuseChanged(job.model);
  std::vector<size_t> hashes;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kConstant)) {
    const Array& value = model.graph.tensors[t].value;
    hashes.push_back(std::hash<std::string_view>()(
        std::string_view(reinterpret_cast<const char*>(value.data()), value.bytes())));
  }
  return hashes;
}

// What all targets are made from.
struct SaveRequest {
  const Session& session;
  std::string path;
  DType dtype;

  const Job& job() const { return session.job(); }
  const Model& base() const { return BaseOf(job().model); }
  const Adapters& adapters() const { return *job().model.adapters; }
};

class WeightsFile final : public SaveTarget {
 public:
  explicit WeightsFile(SaveRequest request) : to_(std::move(request)) {
    RequireWritable(to_.path);
    if (ConfigPathOf(to_.base())) packer_.emplace(to_.base()).RequireReplaceable(to_.path);
  }

  void ListIn(RunFiles& files) const override {
    files.Writes("`save`", to_.path, ModelPart::kWeights);
  }

  void Write(const WeightReader& weights) const override {
    std::vector<SavedTensor> parameters = ParametersToSave(to_.base(), to_.dtype, weights);
    if (!packer_) return WriteTensors(to_.path, parameters);
    packer_->WriteFile(to_.path, std::move(parameters));
  }

 private:
  const SaveRequest to_;
  std::optional<hf::WeightPacker> packer_;
};

class ModelFolder final : public SaveTarget {
 public:
  explicit ModelFolder(SaveRequest request)
      : to_(std::move(request)), folder_(to_.path), contents_(to_.base(), to_.dtype) {
    if (Holds(to_.path, kAdapterConfigFile)) {
      throw InputError(
          "`save` {}: it holds an adapter, which transformers would add to the saved model; name "
          "another folder",
          to_.path);
    }
    contents_.RequireWritableIn(to_.path);
    RequireSameModel(to_.job());
  }

  void ListIn(RunFiles& files) const override {
    const auto list = [&](const std::vector<std::string>& names, ModelPart part) {
      for (const std::string& name : names) files.Writes("`save`", fs::path(to_.path) / name, part);
    };
    const FolderContents::Changes changes = contents_.ChangesTo(to_.path);
    list({kWeightsFile}, ModelPart::kWeights);
    list(changes.written, ModelPart::kFolderFile);
    list(changes.old_shards, ModelPart::kShard);
    list(changes.old_companions, ModelPart::kFolderFile);
  }

  void Write(const WeightReader& weights) const override {
    contents_.Save(to_.path, ParametersToSave(to_.base(), to_.dtype, weights));
  }

 private:
  const SaveRequest to_;
  const OutputFolder folder_;
  const FolderContents contents_;
};

class OnnxCopy final : public SaveTarget {
 public:
  explicit OnnxCopy(SaveRequest request) : to_(std::move(request)) {
    RequireWritable(to_.path);
    if (ConfigPathOf(to_.base()) || !fs::is_regular_file(to_.base().path)) {
      throw InputError(
          "`save` {}: only an ONNX model can be saved as one; end the name in .safetensors",
          to_.path);
    }
    if (to_.dtype != DType::kFloat32) {
      throw InputError("`save` {}: an ONNX model keeps its own types; leave out `save-dtype`",
                       to_.path);
    }
    constants_ = RequireSameModel(to_.job());
  }

  // Only a large model gets a file of data, and it may replace only that of the model that it does.
  void ListIn(RunFiles& files) const override {
    files.Writes("`save`", to_.path, ModelPart::kOnnx);
    int64_t bytes = 0;
    for (const StoredTensorNote& tensor : to_.base().stored)
      bytes += NumElements(tensor.shape) * sizeof(double);
    if (bytes < kMaxOnnxFileBytes / 2) return;
    const bool is_in_place = FileIdentity(to_.path) == FileIdentity(to_.base().path);
    for (const char* ending : {".data", ".data2"}) {
      files.Writes("`save`", to_.path + ending,
                   is_in_place ? ModelPart::kOnnxData : ModelPart::kNone);
    }
  }

  void Write(const WeightReader& weights) const override {
    if (RequireSameModel(to_.job()) != constants_) RefuseChanged(to_.base());
    SaveOnnx(to_.base(), to_.path, weights);
  }

 private:
  const SaveRequest to_;
  std::vector<size_t> constants_;  // At the start.
};

void RequireOnlyAdaptersChange(const SaveRequest& to) {
  const Model& model = to.job().model;
  const auto refuse = [&](const std::string& name) {
    throw InputError("`save` {}: the adapters alone would lose the training of '{}'; add `merge`",
                     to.path, name);
  };
  // The base's notes come first.
  for (size_t i = 0; i < to.base().stored.size(); ++i) {
    if (model.stored[i].trained) refuse(model.stored[i].name);
  }
  for (const StateUpdate& update : model.graph.updates)
    refuse(model.graph.tensors[update.parameter].name);
  // A bias that has moved, if only before the run resumed, is no longer among the base's weights.
  const auto& unchanged = to.session.base().checksums;
  for (const std::string& bias : RoutingBiases(model.graph)) {
    if (to.job().options.balance_bias > 0 || (!unchanged.empty() && !unchanged.contains(bias)))
      refuse(bias);
  }
}

class AdaptersFile final : public SaveTarget {
 public:
  explicit AdaptersFile(SaveRequest request) : to_(std::move(request)) {
    if (fs::path(to_.path).filename() == kAdapterWeightsFile &&
        Holds(FolderOf(to_.path), kAdapterConfigFile)) {
      throw InputError(
          "`save` {}: the config beside it would still describe the old adapters; name the folder",
          to_.path);
    }
    RequireWritable(to_.path);
  }

  // It may replace no input: a folder's config would not follow it.
  void ListIn(RunFiles& files) const override { files.Writes("`save`", to_.path); }

  void Write(const WeightReader& weights) const override {
    RequireOnlyAdaptersChange(to_);
    WriteTensors(to_.path, AdaptersToSave(to_.adapters(), to_.dtype, weights));
  }

 private:
  const SaveRequest to_;
};

class AdaptersFolder final : public SaveTarget {
 public:
  explicit AdaptersFolder(SaveRequest request) : to_(std::move(request)), folder_(to_.path) {
    if (Holds(to_.path, kConfigFile)) {
      throw InputError(
          "`save` {}: it holds a model, to which transformers would add these adapters whenever "
          "it is opened; name another folder, or add `merge`",
          to_.path);
    }
    for (const std::string& file : FilesOfAdapter(to_.path + "/")) RequirePublishable(file);
  }

  void ListIn(RunFiles& files) const override {
    for (const std::string& file : FilesOfAdapter(to_.path + "/"))
      files.Writes("`save`", file, ModelPart::kAdapter);
  }

  void Write(const WeightReader& weights) const override {
    RequireOnlyAdaptersChange(to_);
    WritePeftFolder(to_.path, to_.adapters(), BaseFolder(),
                    AdaptersToSave(to_.adapters(), to_.dtype, weights));
  }

 private:
  // From which transformers would load the same base. Empty if there is none.
  std::string BaseFolder() const {
    const std::optional<std::string> config = ConfigPathOf(to_.base());
    std::string folder = to_.session.weights_option();
    if (!config || folder == kRandomSource) return "";
    if (folder.empty()) folder = FolderOf(*config);
    return Holds(folder, kConfigFile) && FindWeightsFile(folder) ? ResolvedPath(folder) : "";
  }

  const SaveRequest to_;
  const OutputFolder folder_;
};

}  // namespace

std::unique_ptr<SaveTarget> MakeSaveTarget(const Session& session, const std::string& path,
                                           DType dtype, bool merge) {
  const SaveRequest request{session, path, dtype};
  const bool has_adapters = session.job().model.adapters != nullptr;
  if (merge && !has_adapters) throw InputError("`merge` is for adapters; give `lora` or `adapter`");
  if (merge) RequireMergeable(request.adapters());
  if (has_adapters && !merge) {
    if (IsOnnx(path))
      throw InputError("`save` {}: adapters alone are no ONNX model; add `merge`", path);
    RequireOnlyAdaptersChange(request);
    if (NamesFolder(path)) return std::make_unique<AdaptersFolder>(request);
    return std::make_unique<AdaptersFile>(request);
  }
  if (IsOnnx(path)) return std::make_unique<OnnxCopy>(request);
  if (ConfigPathOf(request.base()) && NamesFolder(path))
    return std::make_unique<ModelFolder>(request);
  return std::make_unique<WeightsFile>(request);
}

}  // namespace partita
