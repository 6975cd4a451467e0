#include "api/data.h"

#include <algorithm>
#include <filesystem>

#include "api/session/agreement.h"
#include "api/session/index_uses.h"
#include "frontend/load.h"
#include "ops_info/op_info.h"
#include "ops_info/step/balance.h"
#include "ops_info/step/own_loss.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

// In the folder that `path` is, or lies in.
std::string TokenizerBeside(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return "";
  const fs::path folder = fs::is_directory(path, ignored) ? path : path.parent_path();
  std::vector<fs::path> folders = {folder};
  // The Hub keeps a model's graphs there.
  if (fs::absolute(folder / "name").lexically_normal().parent_path().filename() == "onnx")
    folders.push_back(folder / "..");
  for (const char* name : {"tokenizer.json", "tokenizer.model", "tokenizer_config.json",
                           "vocab.json", "vocab.txt", "spiece.model", "tekken.json"}) {
    for (const fs::path& place : folders) {
      if (fs::exists(fs::symlink_status(place / name, ignored))) return place / name;
    }
  }
  return "";
}

bool HoldsLabels(const Tensor& input, const IndexUse& use) {
  return input.name == kLabelsName || (use.is_target && !use.ignored.empty());
}

ModelTraits TraitsOf(const Job& job) {
  const AttentionReach reach = job.model.reach;
  ModelTraits traits{.is_causal = reach == AttentionReach::kCausal,
                     .tokenizer = TokenizerBeside(job.model.path),
                     .document_leak = job.model.document_leak};
  if (traits.tokenizer.empty()) traits.tokenizer = TokenizerBeside(job.options.model.weights);

  const Graph& graph = job.model.graph;
  const std::vector<std::vector<NodeId>> readers = Readers(graph);
  bool has_labels_in_place = job.options.loss.kind == LossKind::kCrossEntropy;
  bool has_input_ids = false;
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kInput)) {
    has_input_ids |= graph.tensors[t].name == "input_ids";
    if (job.options.loss.kind != LossKind::kModel) continue;
    const IndexUse use = UseOfIndices(graph, readers, t);
    if (!HoldsLabels(graph.tensors[t], use)) continue;
    traits.shifts_labels |= use.is_shifted;
    has_labels_in_place |= use.is_in_place;
    traits.moves_labels |= use.is_target && !use.is_in_place && !use.is_shifted;
  }
  if (!has_labels_in_place || traits.shifts_labels) return traits;
  if (traits.is_causal) traits.repeated_labels = ModelTraits::RepeatedLabels::kShift;
  // Only transformers' name for the input gives reason to expect its convention.
  if (reach == AttentionReach::kUnknown && has_input_ids)
    traits.repeated_labels = ModelTraits::RepeatedLabels::kRefuse;
  return traits;
}

}  // namespace

std::vector<DataField> DataFieldsOf(const Job& job) {
  const Graph& graph = job.step.graph;
  const std::vector<std::vector<NodeId>> readers = Readers(graph);
  const bool takes_documents = TakesDocuments(graph);
  std::vector<DataField> fields;
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kInput)) {
    const Tensor& input = graph.tensors[t];
    if (input.name == kRealRowsName || input.name.starts_with(kBatchCountPrefix)) continue;
    IndexUse use = IsFloat(input.dtype) ? IndexUse() : UseOfIndices(graph, readers, t);
    if (input.name == kLabelsName && job.classes > 0) use = {.limit = job.classes};
    fields.emplace_back(input.name, input.dtype, Shape(input.shape.begin() + 1, input.shape.end()),
                        use.limit, HoldsLabels(input, use), use.ignored);
    if (takes_documents && input.name == kPositionsInput)
      fields.back().derived = DataField::Derived::kPosition;
    if (input.name == kDocumentStartsInput)
      fields.back().derived = DataField::Derived::kDocumentStart;
    if (input.name == kRealTokensName) fields.back().derived = DataField::Derived::kIsReal;
  }
  return fields;
}

Arrays BatchCountsOf(const Job& job, const Dataset& data, std::span<const int64_t> rows) {
  const Graph& graph = job.batch_counts;
  std::vector<Array> values(graph.tensors.size());
  const auto value_of = [&](TensorId t) {
    const Tensor& tensor = graph.tensors[t];
    if (tensor.kind == TensorKind::kInput && values[t].size() == 0)
      values[t] = data.Read(tensor.name, rows).CastTo(tensor.dtype);
    return tensor.kind == TensorKind::kConstant ? tensor.value : values[t];
  };
  for (const Node& node : graph.nodes) {
    std::vector<Array> inputs(node.inputs.size());
    std::ranges::transform(node.inputs, inputs.begin(), value_of);
    const std::vector<Array> outputs =
        EvaluateReference(WholeCall(node.op, TypesOf(graph, node)), inputs);
    for (size_t i = 0; i < outputs.size(); ++i) values[node.outputs[i]] = outputs[i];
  }
  Arrays counts;
  for (const TensorId t : job.step.graph.TensorsOfKind(TensorKind::kInput)) {
    const Tensor& input = job.step.tensor(t);
    if (!input.name.starts_with(kBatchCountPrefix)) continue;
    const int number = std::stoi(input.name.substr(kBatchCountPrefix.size()));
    const Array row = value_of(graph.outputs[number]).CastTo(input.dtype);
    const Array& all = counts[input.name] = Array(input.dtype, input.shape);
    for (int64_t r = 0; r < input.shape[0]; ++r)
      std::copy_n(row.data(), row.bytes(), all.data() + r * row.bytes());
  }
  return counts;
}

RunOptions WithShapesOf(const DataFiles& data, const Ranks& ranks, RunOptions options) {
  ranks.Together([&] {
    options.job.model.data_shapes = PeekDataShapes(data.paths);
    options.job.model.documents |= MarksDocuments(data.paths);
  });
  RequireAgreement(
      ranks, {{"whether the data marks documents", fmt::to_string(options.job.model.documents)}});
  return options;
}

Dataset OpenData(const DataFiles& data, const Session& session) {
  const Job& job = session.job();
  std::optional<Dataset> dataset;
  session.ranks().Together(
      [&] { dataset.emplace(data.paths, DataFieldsOf(job), data.options, TraitsOf(job)); });
  for (const std::string& notice : dataset->notices()) session.ranks().Say(notice);
  return *dataset;
}

Dataset OpenData(const Arrays& data, const Session& session) {
  const Job& job = session.job();
  std::optional<Dataset> dataset;
  session.ranks().Together(
      [&] { dataset = Dataset::InMemory(data, DataFieldsOf(job), TraitsOf(job)); });
  return *dataset;
}

}  // namespace partita
