#include "frontend/onnx/export_changes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <string_view>

namespace partita::frontend {
namespace {

using Strings = std::vector<std::string>;
using Names = std::set<std::string>;

constexpr std::string_view kTrainingExport =
    "use partita.export, or export with dynamo=False, training=TrainingMode.TRAINING and "
    "do_constant_folding=False";

std::string SomeOf(const Strings& names) {
  const size_t shown = std::min<size_t>(names.size(), 3);
  const std::string list = fmt::format("'{}'", fmt::join(std::span(names).first(shown), "', '"));
  return shown == names.size() ? list : fmt::format("{} and {} more", list, names.size() - shown);
}

void CheckListedParameters(const OnnxModel& model, const Verdicts& verdicts, const Names& trained,
                           ExportChanges& changes) {
  std::map<std::string, Strings> holders;
  for (const auto& [name, verdict] : verdicts) {
    for (const std::string& origin : verdict.origins) holders[origin].push_back(name);
  }
  Strings copied;
  Strings lost;
  for (const std::string& parameter : *model.listed_parameters) {
    if (holders[parameter].empty()) lost.push_back(parameter);
    const auto trains = [&](const std::string& name) { return trained.contains(name); };
    if (holders[parameter].size() > 1 && std::ranges::any_of(holders[parameter], trains))
      copied.push_back(parameter);
  }
  if (!copied.empty()) {
    changes.folds.push_back(
        fmt::format("the export holds several copies or parts of {}, such as {}, which would train "
                    "apart; to keep them "
                    "tied, use partita.export or optimize=False",
                    SomeOf(copied), SomeOf(holders[copied[0]])));
  }
  if (!lost.empty()) {
    changes.warnings.push_back(fmt::format(
        "the export has no tensor for {}. That is right for tied weights, but the exporter also "
        "merges small equal tensors and deletes zero biases, which then do not train on their own; "
        "to keep them, use partita.export or optimize=False",
        SomeOf(lost)));
  }
}

// The exporter names a value after the operation that gave it, or "val_N" if it is its own, as a
// Linear's transposed weight is.
bool OnlyRearranges(std::string_view name) {
  name = name.substr(0, name.find_last_not_of("_0123456789") + 1);
  constexpr auto kNames = std::to_array<std::string_view>(
      {"clone", "permute", "squeeze", "t", "transpose", "unsqueeze", "val", "view"});
  return std::ranges::count(kNames, name) > 0;
}

void CheckPrecomputed(const OnnxModel& model, const Verdicts& verdicts, const Names& trained,
                      Strings& folds) {
  Strings origins;
  for (const OnnxTensor& tensor : model.graph.initializers) {
    if (!trained.contains(tensor.stored.name)) continue;
    const Strings& own = verdicts.at(tensor.stored.name).origins;
    if (!own.empty() && !IsOnlyRearranged(tensor, own[0])) origins.push_back(own[0]);
  }
  if (origins.empty()) return;
  folds.push_back(fmt::format(
      "the export holds what the model computes from {}, and those results would train instead; to "
      "train the parameters themselves, use partita.export or optimize=False",
      SomeOf(origins)));
}

void CheckMergedByIdentity(const OnnxModel& model, const Verdicts& verdicts, Strings& warnings) {
  Strings merged;
  for (const OnnxNode& node : model.graph.nodes) {
    if (node.op != "Identity" || node.attributes.Has(kStopsGradient)) continue;
    const auto source = verdicts.find(node.inputs[0]);
    if (source != verdicts.end() && source->second.role != Role::kConstant) {
      merged.push_back(node.outputs[0]);
    }
  }
  if (merged.empty()) return;
  warnings.push_back(fmt::format(
      "the exporter merged {} into other tensors with equal values, and they will train as one; to "
      "keep them apart, {}",
      SomeOf(merged), kTrainingExport));
}

// The older exporter renames a weight only when it folds something into it, and the default one
// adds a bias of this name to a layer that had none.
bool HoldsBatchNorm(const OnnxNode& node, const Verdicts& verdicts) {
  if (node.op != "Conv" && node.op != "ConvTranspose" && node.op != "Gemm") return false;
  const auto bias = node.inputs.size() > 2 ? verdicts.find(node.inputs[2]) : verdicts.end();
  return node.holds_batch_norm || node.inputs[1].starts_with("onnx::Conv_") ||
         (bias != verdicts.end() && bias->second.reason == kBiasOfFoldedBatchNorm);
}

void CheckBatchNorm(const OnnxModel& model, const Verdicts& verdicts, const Names& trained,
                    ExportChanges& changes) {
  Strings fixed;
  Strings folded;
  bool shows_any = false;
  for (const OnnxNode& node : model.graph.nodes) {
    if (node.op == "BatchNormalization" && !IsInTrainingMode(node)) fixed.push_back(node.name);
    const bool holds_one = HoldsBatchNorm(node, verdicts);
    shows_any |= holds_one || node.op == "BatchNormalization";
    const auto trains = [&](const std::string& name) { return trained.contains(name); };
    if (holds_one && std::ranges::any_of(node.inputs, trains)) folded.push_back(node.name);
  }
  Strings absent;
  for (const std::string& buffer : model.listed_buffers) {
    constexpr std::string_view kSuffix = ".running_var";
    if (!shows_any && buffer.ends_with(kSuffix) && !verdicts.contains(buffer))
      absent.push_back(buffer.substr(0, buffer.size() - kSuffix.size()));
  }
  if (!fixed.empty()) {
    changes.warnings.push_back(fmt::format(
        "BatchNorm was exported in eval mode at {}, so it trains with fixed statistics; to use "
        "each batch's, {}",
        SomeOf(fixed), kTrainingExport));
  }
  if (!absent.empty()) {
    changes.warnings.push_back(fmt::format(
        "the export has no BatchNorm {}. That is right if the model does not use it, but it may "
        "have been folded into another layer; to keep it, {}",
        SomeOf(absent), kTrainingExport));
  }
  if (!folded.empty()) {
    changes.folds.push_back(fmt::format(
        "BatchNorm was folded into the layer before it at {}, which would train in its place, with "
        "fixed statistics; to keep it, {}",
        SomeOf(folded), kTrainingExport));
  }
}

}  // namespace

ExportChanges FindExportChanges(const OnnxModel& model, const Verdicts& verdicts,
                                const std::vector<StoredTensorNote>& stored) {
  Names trained;
  for (const StoredTensorNote& note : stored) {
    if (note.trained) trained.insert(note.name);
  }
  ExportChanges changes;
  if (model.listed_parameters) {
    CheckListedParameters(model, verdicts, trained, changes);
    CheckPrecomputed(model, verdicts, trained, changes.folds);
  } else {
    CheckMergedByIdentity(model, verdicts, changes.warnings);
  }
  CheckBatchNorm(model, verdicts, trained, changes);
  return changes;
}

bool IsOnlyRearranged(const OnnxTensor& tensor, const std::string& origin) {
  const auto is_harmless = [&](const std::string& step) {
    return step == origin || OnlyRearranges(step);
  };
  return is_harmless(tensor.stored.name) && std::ranges::all_of(tensor.folded_from, is_harmless);
}

}  // namespace partita::frontend
