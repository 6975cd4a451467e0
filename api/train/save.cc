#include "api/save.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <set>
#include <sstream>
#include <utility>

#include "api/session/run_files.h"
#include "frontend/hf/save.h"
#include "frontend/hf/vision_tower.h"
#include "frontend/onnx/save.h"
#include "io/file.h"
#include "io/file_identity.h"
#include "io/safetensors.h"
#include "io/slabs.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

bool IsOnnx(const std::string& path) { return HasExtension(path, ".onnx"); }

bool NamesFolder(const std::string& path) {
  std::error_code ignored;
  const auto ends_in = [&](const char* extension) { return HasExtension(path, extension); };
  return std::ranges::none_of(std::array{".safetensors", ".onnx", ".bin", ".pt", ".pth"},
                              ends_in) &&
         (fs::is_directory(path, ignored) || !fs::exists(path, ignored));
}

void WriteTensors(const Model& model, const std::string& path, DType dtype,
                  const WeightReader& weights) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    entries.push_back({model.graph.tensors[t].name, dtype, model.graph.tensors[t].shape});
  }
  SafetensorsWriter writer(path, entries, {{"format", "pt"}});
  for (const auto& entry : entries) {
    for (const Shard& slab : SlabsOf(entry.shape))
      writer.Append(entry.name, weights(entry.name, slab));
  }
  writer.Commit();
}

// The weights must not be saved with a model that they were not trained in.
[[noreturn]] void RefuseChanged(const Model& model) {
  throw InputError("{}: has changed since the run read it; put it back", model.path);
}

// Reads the model again. Returns hashes of its constants' values, which its fingerprint leaves out.
std::vector<size_t> RequireSameModel(const Job& job) {
  const Model model = job.options.load(job.options.model);
  if (model.fingerprint != job.model.fingerprint) RefuseChanged(job.model);
  std::vector<size_t> hashes;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kConstant)) {
    const Array& value = model.graph.tensors[t].value;
    hashes.push_back(std::hash<std::string_view>()(
        std::string_view(reinterpret_cast<const char*>(value.data()), value.bytes())));
  }
  return hashes;
}

std::set<std::string> NamesThatTrain(const StepGraph& step) {
  std::set<std::string> names;
  for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kParameter)) {
    if (step.uses[t].has_gradient) names.insert(step.tensor(t).name);
  }
  return names;
}

bool IsFinite(const Array& values) {
  const Array floats = values.CastTo(DType::kFloat32);
  return std::ranges::all_of(floats.values<float>(), [](float x) { return std::isfinite(x); });
}

}  // namespace

class Saver::Target {
 public:
  Target(const Job& job, std::string path, DType dtype)
      : job_(job), path_(std::move(path)), dtype_(dtype) {
    const std::optional<std::string> config = ConfigPathOf(job.model);
    if (config && !IsOnnx(path_)) hf::RequireNoTowerLost(*config, path_, NamesFolder(path_));
    if (config && NamesFolder(path_)) {
      folder_.emplace(path_);
      contents_.emplace(*config, dtype);
      contents_->RequireWritableIn(path_);
      RequireSameModel(job);
      return;
    }
    RequireWritable(path_);
    if (!IsOnnx(path_)) return;
    if (config || !fs::is_regular_file(job.model.path)) {
      throw InputError(
          "`save` {}: only an ONNX model can be saved as one; end the name in .safetensors", path_);
    }
    if (dtype != DType::kFloat32) {
      throw InputError("`save` {}: an ONNX model keeps its own types; leave out `save-dtype`",
                       path_);
    }
    constants_ = RequireSameModel(job);
  }

  void ListIn(RunFiles& files) const {
    if (IsOnnx(path_)) return ListOnnxIn(files);
    if (!contents_) return files.Writes("`save`", path_, ModelPart::kWeights);
    const auto list = [&](const std::vector<std::string>& names, ModelPart part) {
      for (const std::string& name : names) files.Writes("`save`", fs::path(path_) / name, part);
    };
    const FolderContents::Changes changes = contents_->ChangesTo(path_);
    list({"model.safetensors"}, ModelPart::kWeights);
    list(changes.written, ModelPart::kFolderFile);
    list(changes.old_shards, ModelPart::kShard);
    list(changes.old_companions, ModelPart::kFolderFile);
  }

  void Write(const WeightReader& unchecked) const {
    const std::set<std::string> trained = NamesThatTrain(job_.step);
    const WeightReader weights = [&](const std::string& name, const Shard& slab) {
      Array values = unchecked(name, slab);
      if (!trained.contains(name) || IsFinite(values.CastTo(dtype_))) return values;
      throw std::runtime_error(fmt::format(
          "{} was not written, as '{}' {}", path_, name,
          IsFinite(values) ? fmt::format("overflows {}. Try a wider `save-dtype`", NameOf(dtype_))
                           : "is not finite. Try a lower `lr`"));
    };
    const auto write_tensors = [&](const std::string& file) {
      WriteTensors(job_.model, file, dtype_, weights);
    };
    if (contents_) return contents_->Save(path_, write_tensors);
    if (!IsOnnx(path_)) return write_tensors(path_);
    if (RequireSameModel(job_) != constants_) RefuseChanged(job_.model);
    SaveOnnx(job_.model, path_, weights);
  }

 private:
  // Only a large model gets a file of data, and it may replace only that of the model that it does.
  void ListOnnxIn(RunFiles& files) const {
    files.Writes("`save`", path_, ModelPart::kOnnx);
    int64_t bytes = 0;
    for (const StoredTensorNote& tensor : job_.model.stored)
      bytes += NumElements(tensor.shape) * sizeof(double);
    if (bytes < kMaxOnnxFileBytes / 2) return;
    const bool is_in_place = FileIdentity(path_) == FileIdentity(job_.model.path);
    for (const char* ending : {".data", ".data2"})
      files.Writes("`save`", path_ + ending, is_in_place ? ModelPart::kOnnxData : ModelPart::kNone);
  }

  const Job& job_;
  const std::string path_;
  const DType dtype_;
  std::vector<size_t> constants_;  // Of an ONNX model, at the start.
  // These two only for a folder.
  std::optional<OutputFolder> folder_;
  std::optional<FolderContents> contents_;
};

Saver::Saver(Session& session, std::string path, DType dtype)
    : session_(session), path_(std::move(path)) {
  RunFiles files(session, {.weights = session.weights_option()});
  Prepare(dtype, files);
  files.RequireApart();
}

Saver::Saver(Session& session, std::string path, DType dtype, RunFiles& files)
    : session_(session), path_(std::move(path)) {
  Prepare(dtype, files);
}

Saver::~Saver() = default;

void Saver::Prepare(DType dtype, RunFiles& files) {
  session_.ranks().Together([&] {
    if (!session_.ranks().is_first()) return;
    target_ = std::make_unique<Target>(session_.job(), path_, dtype);
    target_->ListIn(files);
  });
}

void Saver::Save() const {
  const Ranks& ranks = session_.ranks();
  const Ranks::Activity activity = ranks.Doing("Saving " + path_);
  // The first rank calls for each slab as it comes to write it, and then for none.
  const auto gather = [&](const std::string& own_call) -> std::optional<Array> {
    std::istringstream call(ranks.world().Exchange(own_call)[0]);
    Span rows;
    if (!(call >> rows.extent >> rows.begin >> rows.size).ignore()) return std::nullopt;
    const std::string name = call.str().substr(call.tellg());
    return session_.Parameter(name, rows.size < rows.extent ? std::optional(rows) : std::nullopt)
        .value_or(Array());
  };
  std::exception_ptr failure;
  if (ranks.is_first()) {
    try {
      target_->Write([&](const std::string& name, const Shard& slab) {
        const Span rows = slab.dims.empty() ? Span() : slab.dims[0][0];
        return *gather(fmt::format("{} {} {} {}", rows.extent, rows.begin, rows.size, name));
      });
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  while (gather("")) continue;
  ranks.Together([&] {
    if (failure) std::rethrow_exception(failure);
  });
}

void SaveWeights(Session& session, const std::string& path, DType dtype) {
  Saver(session, path, dtype).Save();
}

}  // namespace partita
