#include "tests/fuzz/targets.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "api/data.h"
#include "api/planning.h"
#include "frontend/weight_files.h"
#include "io/byte_size.h"
#include "io/glob.h"
#include "ops_info/ops/functions.h"
#include "runtime/checkpoint/checksums.h"
#include "runtime/checkpoint/reader.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

// Past this, reading or lowering is slow for good reason.
constexpr int64_t kMostElements = 1 << 16;
constexpr size_t kMostOperators = 200;
constexpr int kMostDevices = 16;

const Scratch& Files() {
  static const Scratch scratch;
  return scratch;
}

void PlanAndLower(const Job& job, PlanningOptions planning) {
  planning.search.time_limit_seconds = 0;
  const Cluster cluster = ChooseCluster(planning);
  if (job.step.operators.size() > kMostOperators || cluster.devices > kMostDevices) return;
  const PlanResult result = PlanJob(job, planning, cluster);
  SummaryOf(job, planning, cluster, result);
  if (!planning.plan_file.empty()) ProvenPrograms(job, result.plan, cluster);
}

void Import(const std::string& path, const ModelOptions& options, uint64_t seed) {
  const Job job = LoadJob({.load = ModelFile(path),
                           .model = options,
                           .loss = {LossKind::kMse},
                           .precision = seed % 4 == 0 ? DType::kBFloat16 : DType::kFloat32},
                          {.training = seed % 3 != 0});
  DataFieldsOf(job);
  for (const TensorId t : job.model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = job.model.graph.tensors[t];
    if (job.model.weights && NumElements(parameter.shape) < kMostElements)
      job.model.weights(parameter.name, Shard::Whole(parameter.shape));
  }
  PlanAndLower(job, {.devices = 2,
                     .search = {.strategy = {.kind = StrategyName::Kind::kRandom, .seed = seed}}});
}

void FuzzOnnx(std::string_view bytes) {
  Import(Files().Write(bytes.starts_with('<') ? "model.onnxtxt" : "model.onnx", bytes),
         {.assume_open_dims = true}, bytes.size());
}

void FuzzConfig(std::string_view bytes) {
  // The other targets' files would pass for its weights.
  static const Scratch folder;
  Import(folder.Write("config.json", bytes), {.batch = 2, .sequence = 4}, bytes.size());
}

void ReadEnds(const Dataset& data) {
  for (const DataField& field : data.fields())
    data.Read(field.name, std::vector{int64_t{0}, data.rows() - 1});
}

// The first byte says what the rest is. A header of text gets its length, which no mutation would.
void FuzzData(std::string_view bytes) {
  const std::vector<DataField> tokens = {{"input_ids", DType::kInt64, {3}, 300},
                                         {"labels", DType::kInt64, {3}, 300, true}};
  const char kind = bytes.empty() ? 0 : bytes[0];
  std::string rest(bytes.substr(bytes.empty() ? 0 : 1));
  if (kind == 't' || kind == 'b')
    return ReadEnds(Dataset({Files().Write(kind == 't' ? "a.txt" : "a.bin", rest)}, tokens));
  if (kind == 'w')
    return ReadEnds(Dataset({Files().Write("a.bin", rest)}, tokens, {DType::kUInt32}));
  if (kind == 'x') {
    Files().Write("indexed.idx", rest);
    return ReadEnds(Dataset({Files().Write("indexed.bin", "12345678")}, tokens));
  }
  if (kind == 'h' || kind == 'l') {
    const uint64_t length = std::min(rest.find('\n'), rest.size());
    rest.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
  }
  if (kind == 'l') {
    return ReadEnds(Dataset({Files().Write("a.safetensors", rest)}, tokens, {},
                            {ModelTraits::RepeatedLabels::kShift, /*is_causal=*/true}));
  }
  if (kind == 'i')
    WriteSafetensors(Files().Path("shard.safetensors"), {{"x", Array(DType::kFloat32, {1, 2})}});
  const std::string path = Files().Write(kind == 'i' ? "index.json" : "a.safetensors", rest);
  for (const auto& [name, stored] : ReadWeightsFile(path)) ReadArray(stored).ToDoubles();
  if (kind != 'i')
    ReadEnds(
        Dataset({path}, {{"x", DType::kFloat32, {2}}, {"labels", DType::kInt64, {}, 256, true}}));
}

const Job& SmallJob() {
  static const Job job = LoadJob({.load = ModelBuiltBy("small", [](ModelBuilder& model) {
                                    const Value x = model.Input("x", DType::kFloat32, {4, 6});
                                    const Value w = model.Parameter("w", {6, 6}, {});
                                    const Value hidden = Unary("Tanh", MatMul(x, w));
                                    model.Output(MatMul(Softmax(MatMul(hidden, w), 1) + hidden,
                                                        model.Parameter("head", {6, 3}, {})));
                                  })});
  return job;
}

// The checksum is put right, so that what it guards is reached.
void ReadCheckpoint(const std::string& text) {
  for (const char* name : {"rank-00000.safetensors", "rank-00001.safetensors"})
    WriteSafetensors(Files().Path(name), {{"weights/w", Array(DType::kFloat32, {1, 3})}});
  Files().Write("manifest.textproto",
                fmt::format("{}\nchecksum: {}\n", text, ChecksumOf(text + "\n")));
  CheckpointReader reader(Files().folder());
  for (const Manifest::Parameter& parameter : reader.manifest().parameters()) {
    const Shape shape(parameter.shape().begin(), parameter.shape().end());
    // A job reads only what has its own shapes.
    if (shape.size() < 4 && std::ranges::all_of(shape, [](int64_t extent) { return extent < 40; }))
      reader.Read(parameter.name(), 0, Shard::Whole(shape), DType::kFloat32);
  }
}

// The first line says what the rest is.
void FuzzSettings(std::string_view bytes) {
  const std::string_view kind = bytes.substr(0, bytes.find('\n'));
  const std::string text(bytes.substr(std::min(kind.size() + 1, bytes.size())));
  const auto file = [&] { return Files().Write("settings.textproto", text); };
  if (kind == "cluster") PlanAndLower(SmallJob(), {.cluster = file()});
  if (kind == "pins") PlanAndLower(SmallJob(), {.devices = 4, .pins_file = file()});
  if (kind == "plan") PlanAndLower(SmallJob(), {.devices = 6, .plan_file = file()});
  if (kind == "strategy")
    PlanAndLower(SmallJob(), {.devices = 4, .search = {.strategy = ParseStrategy(text)}});
  if (kind == "manifest") ReadCheckpoint(text);
  if (kind == "size") ParseByteSize(text);
  if (kind == "glob") MatchesGlob(text, "model.layers.3.mlp.up_proj.weight");
}

const std::map<std::string, void (*)(std::string_view)> kTargets = {
    {"config", FuzzConfig}, {"data", FuzzData}, {"onnx", FuzzOnnx}, {"settings", FuzzSettings}};

}  // namespace

std::vector<std::string> FuzzTargets() {
  const auto names = kTargets | std::views::keys;
  return {names.begin(), names.end()};
}

std::string Fuzz(const std::string& target, std::string_view bytes) {
  try {
    kTargets.at(target)(bytes);
    return "";
  } catch (const InputError& error) {
    return error.what();
  } catch (const NoPlanFits& error) {
    return error.what();
  } catch (const DamagedCheckpoint& error) {
    return error.what();
  }
}

}  // namespace partita
