#include "api/save.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <sstream>

#include "frontend/hf/save.h"
#include "frontend/onnx/save.h"
#include "io/file.h"
#include "io/safetensors.h"
#include "io/slabs.h"

namespace partita {
namespace {

bool IsOnnx(const std::string& path) { return HasExtension(path, ".onnx"); }

bool IsHuggingFace(const Model& model) {
  return std::filesystem::is_directory(model.path) || HasExtension(model.path, ".json");
}

bool IsFolder(const Model& model, const std::string& path) {
  std::error_code ignored;
  const auto ends_in = [&](const char* extension) { return HasExtension(path, extension); };
  return IsHuggingFace(model) &&
         std::ranges::none_of(std::array{".safetensors", ".onnx", ".bin", ".pt", ".pth"},
                              ends_in) &&
         (std::filesystem::is_directory(path, ignored) || !std::filesystem::exists(path, ignored));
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

void Write(const Model& model, const std::string& path, DType dtype, const WeightReader& weights) {
  if (IsOnnx(path)) return SaveOnnx(model, path, weights);
  if (!IsFolder(model, path)) return WriteTensors(model, path, dtype, weights);
  SaveHuggingFaceFolder(model.path, path, dtype, [&](const std::string& file) {
    WriteTensors(model, file, dtype, weights);
  });
}

}  // namespace

void RequireSavable(const Job& job, const std::string& path, DType dtype) {
  if (IsFolder(job.model, path)) return PrepareHuggingFaceFolder(path);
  RequireWritable(path);
  if (!IsOnnx(path)) return;
  if (!std::filesystem::is_regular_file(job.model.path) || IsHuggingFace(job.model)) {
    throw InputError(
        "--save {}: only an ONNX model can be saved as one; end the name in .safetensors", path);
  }
  if (dtype != DType::kFloat32)
    throw InputError("--save {}: an ONNX model keeps its own types; leave out --save-dtype", path);
}

void SaveWeights(Session& session, const std::string& path, DType dtype) {
  const Ranks& ranks = session.ranks();
  const Ranks::Activity activity = ranks.Doing("Saving " + path);
  // The first rank calls for each slab as it comes to write it, and then for none.
  const auto gather = [&](const std::string& own_call) -> std::optional<Array> {
    std::istringstream call(ranks.world().Exchange(own_call)[0]);
    Span rows;
    if (!(call >> rows.extent >> rows.begin >> rows.size).ignore()) return std::nullopt;
    const std::string name = call.str().substr(call.tellg());
    return session.Parameter(name, rows.size < rows.extent ? std::optional(rows) : std::nullopt)
        .value_or(Array());
  };
  std::exception_ptr failure;
  if (ranks.is_first()) {
    try {
      RequireSavable(session.job(), path, dtype);
      Write(session.job().model, path, dtype, [&](const std::string& name, const Shard& slab) {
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

}  // namespace partita
