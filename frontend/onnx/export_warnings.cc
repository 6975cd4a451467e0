#include "frontend/onnx/export_warnings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

namespace partita::frontend {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view kTrainingExport =
    "use partita.export, or export with dynamo=False, training=TrainingMode.TRAINING and "
    "do_constant_folding=False";

std::string SomeOf(const Strings& names) {
  const size_t shown = std::min<size_t>(names.size(), 3);
  const std::string list = fmt::format("'{}'", fmt::join(std::span(names).first(shown), "', '"));
  return shown == names.size() ? list : fmt::format("{} and {} more", list, names.size() - shown);
}

void CheckListedParameters(const OnnxModel& model, const Verdicts& verdicts, Strings& warnings) {
  std::map<std::string, Strings> holders;
  for (const auto& [name, verdict] : verdicts) {
    for (const std::string& origin : verdict.origins) holders[origin].push_back(name);
  }
  Strings copied;
  Strings lost;
  for (const std::string& parameter : *model.listed_parameters) {
    if (holders[parameter].empty()) lost.push_back(parameter);
    if (holders[parameter].size() > 1) copied.push_back(parameter);
  }
  if (!copied.empty()) {
    warnings.push_back(fmt::format(
        "the export holds several copies of {}, such as {}, which will train apart; to keep them "
        "tied, use partita.export or optimize=False",
        SomeOf(copied), SomeOf(holders[copied[0]])));
  }
  if (!lost.empty()) {
    warnings.push_back(fmt::format(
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

void CheckPrecomputed(const OnnxModel& model, const Verdicts& verdicts, Strings& warnings) {
  Strings origins;
  for (const OnnxTensor& tensor : model.graph.initializers) {
    const auto verdict = verdicts.find(tensor.stored.name);
    if (verdict == verdicts.end() || verdict->second.origins.empty()) continue;
    const std::string& origin = verdict->second.origins[0];
    const auto is_harmless = [&](const std::string& step) {
      return step == origin || OnlyRearranges(step);
    };
    if (!is_harmless(tensor.stored.name) || !std::ranges::all_of(tensor.folded_from, is_harmless)) {
      origins.push_back(origin);
    }
  }
  if (origins.empty()) return;
  warnings.push_back(fmt::format(
      "the export holds what the model computes from {}, and those results will train instead; to "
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

void CheckBatchNorm(const OnnxModel& model, const Verdicts& verdicts, Strings& warnings) {
  Strings fixed;
  Strings folded;
  for (const OnnxNode& node : model.graph.nodes) {
    if (node.op == "BatchNormalization" && !IsInTrainingMode(node)) fixed.push_back(node.name);
    // The older exporter renames a weight only when it folds something into it.
    if (node.op == "Conv" && node.inputs[1].starts_with("onnx::Conv_") &&
        verdicts.contains(node.inputs[1])) {
      folded.push_back(node.name);
    }
  }
  for (const std::string& buffer : model.listed_buffers) {
    constexpr std::string_view kSuffix = ".running_var";
    if (fixed.empty() && buffer.ends_with(kSuffix) && !verdicts.contains(buffer)) {
      folded.push_back(buffer.substr(0, buffer.size() - kSuffix.size()));
    }
  }
  if (!fixed.empty()) {
    warnings.push_back(fmt::format(
        "BatchNorm was exported in eval mode at {}, so it trains with fixed statistics; to use "
        "each batch's, {}",
        SomeOf(fixed), kTrainingExport));
  }
  if (!folded.empty()) {
    warnings.push_back(fmt::format(
        "BatchNorm was folded into the layer before it at {}, which trains in its place, with "
        "fixed statistics; to keep it, {}",
        SomeOf(folded), kTrainingExport));
  }
}

}  // namespace

std::vector<std::string> ExportWarnings(const OnnxModel& model, const Verdicts& verdicts) {
  Strings warnings;
  if (model.listed_parameters) {
    CheckListedParameters(model, verdicts, warnings);
    CheckPrecomputed(model, verdicts, warnings);
  } else {
    CheckMergedByIdentity(model, verdicts, warnings);
  }
  CheckBatchNorm(model, verdicts, warnings);
  return warnings;
}

}  // namespace partita::frontend
