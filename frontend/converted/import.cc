#include "frontend/converted/import.h"

#include <algorithm>
#include <memory>
#include <set>
#include <string_view>
#include <utility>

#include "frontend/converted/build_graph.h"
#include "frontend/converted/graph_file.h"
#include "frontend/converted/routers.h"
#include "frontend/hf/config.h"
#include "frontend/hf/folder_weights.h"
#include "frontend/hf/import.h"
#include "frontend/hf/token_shape.h"
#include "frontend/onnx/lower_graph.h"
#include "frontend/stable_hash.h"
#include "frontend/trainable.h"
#include "ops_info/ops/routing.h"

namespace partita {
namespace {

using converted::GraphFile;
using converted::ParameterNote;
using Names = std::set<std::string>;

Shape TokensFor(const GraphFile& file, const std::string& config_path, ModelOptions options,
                std::vector<std::string>& warnings) {
  if (file.least_sequence == file.most_sequence && !hf::SequenceOf(options))
    options.sequence = file.most_sequence;
  const int64_t assumed =
      std::clamp(hf::kMaxAssumedSequence, file.least_sequence, file.most_sequence);
  return hf::TokenShape(config_path, std::move(options), assumed, warnings);
}

std::string DocumentLeak(const GraphFile& file, int64_t sequence) {
  if (!file.document_leak.empty() || sequence <= file.most_packed_sequence)
    return file.document_leak;
  return fmt::format(
      "in rows of more than {} tokens, its code counts a token's place from the start of the row",
      file.most_packed_sequence);
}

// It goes by what the graph was made from, so a run resumes after the folder is converted again.
std::string FingerprintOf(const GraphFile& file) {
  std::string identity = file.identity;
  for (const ParameterNote& note : file.parameters) identity += note.name + ToString(note.shape);
  return fmt::format("{:016x}", StableHash(identity));
}

// Nothing unless its names start with the prefix, and are no other parameter's without it.
std::optional<StoredForm> WithoutPrefix(StoredForm form, const std::string& prefix,
                                        const Names& taken) {
  const auto shorten = [&](std::string& name) {
    return name.starts_with(prefix) && !taken.contains(name.erase(0, prefix.size()));
  };
  const bool all = form.pieces.empty()
                       ? shorten(form.name)
                       : std::ranges::all_of(form.pieces, shorten, &StoredRows::name);
  return all && !prefix.empty() ? std::optional(form) : std::nullopt;
}

void NoteStorage(const GraphFile& file, Model& model) {
  Names taken;
  for (const ParameterNote& note : file.parameters) {
    taken.insert(note.name);
    taken.insert(note.tied.begin(), note.tied.end());
    for (const StoredForm& form : note.forms) taken.insert(form.name);
  }
  StoredForms stored{.code_files = file.code_files};
  for (const ParameterNote& note : file.parameters) {
    std::vector<StoredForm> forms = note.forms;
    forms.push_back({note.name});
    for (const std::string& name : note.tied) forms.push_back({name});
    for (size_t i = 0, given = forms.size(); i < given; ++i) {
      if (const std::optional<StoredForm> bare = WithoutPrefix(forms[i], file.prefix, taken))
        forms.push_back(*bare);
    }
    for (const StoredForm& form : forms) {
      if (!note.tied.empty() && form.IsPlain()) model.aliases[note.name].push_back(form.name);
    }
    stored.parameters[note.name] = {note.shape, std::move(forms)};
    if (note.never_half) stored.never_half.insert(note.name);
    if (!IsFloat(note.dtype)) stored.integers[note.name] = note.dtype;
  }
  for (const Node& node : model.graph.nodes) {
    if (node.op == kRoutingOp && node.inputs.size() > 2)
      stored.never_half.insert(model.graph.tensors[node.inputs[2]].name);
  }
  model.stored_forms = std::make_shared<const StoredForms>(std::move(stored));
}

void NoteParameters(const GraphFile& file, Model& model) {
  const std::vector<TensorId> ids = model.graph.TensorsOfKind(TensorKind::kParameter);
  for (size_t i = 0; i < ids.size(); ++i) {
    const ParameterNote& note = file.parameters[i];
    const bool trained = model.graph.tensors[ids[i]].trainable;
    model.stored.push_back({note.name, note.shape, trained,
                            trained        ? "a parameter of the architecture"
                            : note.trained ? "no gradient reaches it"
                                           : "transformers does not train it"});
    if (note.start) model.initializations[note.name] = *note.start;
    if (note.first_values) model.first_values[note.name] = *note.first_values;
  }
}

// PEFT adapts modules, each with an adapter of its own. Of tied names, the head's is the last.
void NoteLinearLayers(const GraphFile& file, const Names& routers, Model& model) {
  constexpr std::string_view kEnding = ".weight";
  for (const ParameterNote& note : file.parameters) {
    if (note.shape.size() != 2) continue;
    std::string module = note.tied.empty() ? note.name : note.tied.back();
    const bool is_weight = module.ends_with(kEnding);
    if (is_weight) module.resize(module.size() - kEnding.size());
    model.linear_layers[note.name] = {
        note.module.empty() ? module : note.module,
        note.adapted && is_weight && note.tied.empty() && !routers.contains(note.name)};
  }
}

}  // namespace

Model LoadConverted(const std::string& path, const std::string& graph_path,
                    const ModelOptions& options) {
  const std::string config_path = HuggingFaceConfigOf(path).value_or(path);
  const hf::Config config(config_path);
  hf::RequireKnownQuantization(config);
  const GraphFile file = converted::ReadGraphFile(graph_path, config_path, hf::SequenceOf(options));
  frontend::RequireSupportedOps(file.onnx);
  Model model{.path = path, .fingerprint = FingerprintOf(file)};
  const Shape tokens = TokensFor(file, config_path, options, model.warnings);
  model.document_leak = DocumentLeak(file, tokens[1]);
  // The data's own checks then let through only rows that need no such inputs.
  ModelOptions followed = options;
  followed.documents &= model.document_leak.empty();
  if (options.documents && !followed.documents && options.data_shapes.empty()) {
    model.warnings.push_back(
        fmt::format("{}: it takes only one document in a row: {}", path, model.document_leak));
  }
  Names routers;
  try {
    model.graph = converted::BuildGraph(file, tokens, followed);
    routers = converted::MarkRouters(model.graph);
  } catch (const InputError& error) {
    throw InputError("{}: {}", graph_path, error.what());
  }
  model.converted_graph = graph_path;
  model.output_names = {"logits"};
  model.reach = file.is_causal ? AttentionReach::kCausal : AttentionReach::kUnknown;
  for (const std::string& warning : file.warnings)
    model.warnings.push_back(fmt::format("{}: {}", config_path, warning));
  if (!routers.empty()) model.balance_loss = file.balance_loss;
  if (routers.empty() && file.balance_loss != 0) {
    model.warnings.push_back(fmt::format(
        "{}: asks for a balancing loss, but its graph shows no routed experts, so none is added",
        config_path));
  }
  NoteParameters(file, model);
  NoteStorage(file, model);
  NoteLinearLayers(file, routers, model);
  ApplyFreezing(options, model);
  hf::WarnOfAdapter(config_path, options, model);
  hf::AttachFolderWeights(config_path, {}, model);
  return model;
}

}  // namespace partita
