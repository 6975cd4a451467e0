#include "api/save.h"

#include <filesystem>

#include "frontend/onnx/save.h"
#include "io/file.h"
#include "io/safetensors.h"

namespace partita {
namespace {

bool IsOnnx(const std::string& path) { return HasExtension(path, ".onnx"); }

void Write(const Model& model, const std::string& path, DType dtype, const WeightReader& weights) {
  if (IsOnnx(path)) return SaveOnnx(model, path, weights);
  std::vector<SafetensorsWriter::Entry> entries;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    entries.push_back({model.graph.tensors[t].name, dtype, model.graph.tensors[t].shape});
  }
  SafetensorsWriter writer(path, entries, {{"format", "pt"}});
  for (const auto& entry : entries)
    writer.Append(entry.name, weights(entry.name, Shard::Whole(entry.shape)));
  writer.Commit();
}

}  // namespace

void RequireSavable(const Job& job, const std::string& path, DType dtype) {
  RequireWritable(path);
  if (!IsOnnx(path)) return;
  if (!std::filesystem::is_regular_file(job.model.path) || HasExtension(job.model.path, ".json")) {
    throw InputError(
        "--save {}: only an ONNX model can be saved as one; end the name in .safetensors", path);
  }
  if (dtype != DType::kFloat32)
    throw InputError("--save {}: an ONNX model keeps its own types; leave out --save-dtype", path);
}

void SaveWeights(Session& session, const std::string& path, DType dtype) {
  const Ranks& ranks = session.ranks();
  // The first rank calls for each parameter as it comes to write it, and then for none.
  const auto call = [&](const std::string& name) { return ranks.world().Exchange(name)[0]; };
  std::exception_ptr failure;
  if (ranks.is_first()) {
    std::pair<std::string, Array> held;
    try {
      Write(session.job().model, path, dtype, [&](const std::string& name, const Shard& shard) {
        if (held.first != name) {
          held = {};
          held = {name, *session.Parameter(call(name))};
        }
        return shard.LocalShape() == held.second.shape() ? held.second
                                                         : ExtractShard(held.second, shard);
      });
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  for (std::string name = call(""); !name.empty(); name = call("")) session.Parameter(name);
  ranks.Together([&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace partita
