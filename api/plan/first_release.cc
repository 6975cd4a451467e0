#include "api/plan/first_release.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "frontend/class_weights.h"
#include "io/glob.h"

namespace partita {
namespace {

using Names = std::set<std::string>;

Names ParametersOf(const Model& model) {
  Names names;
  for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter))
    names.insert(model.graph.tensors[t].name);
  return names;
}

// A JobOptions::load that says in today's options what the first release did unasked.
struct FirstImport {
  std::function<Model(const ModelOptions&)> load;
  bool with_loss = false;

  Model operator()(const ModelOptions& given) const {
    ModelOptions options = given;
    options.as_exported = true;
    options.weights = "random";  // So that no stored head unties the model.
    Model model = load(options);
    for (const StoredTensorNote& note : model.stored) {
      if (note.reason == kClassWeightsReason && NumElements(note.shape) > 1)
        options.unfreeze.push_back(note.name);
    }
    for (const std::string& name : SingleConstants(model, options)) options.freeze.push_back(name);
    if (options.freeze != given.freeze || options.unfreeze != given.unfreeze) model = load(options);
    // `unfreeze` outranks `freeze`, but class weights needed none to be parameters.
    for (StoredTensorNote& note : model.stored) {
      if (!note.trained || !MatchesAnyGlob(given.freeze, note.name) ||
          MatchesAnyGlob(given.unfreeze, note.name) ||
          std::ranges::count(options.unfreeze, note.name) == 0) {
        continue;
      }
      std::ranges::find(model.graph.tensors, note.name, &Tensor::name)->trainable = false;
      note.trained = false;
    }
    for (std::string& fold : std::exchange(model.folds, {}))
      model.warnings.push_back(std::move(fold));
    return model;
  }

  // The parameters of one element that were constants: `freeze` makes just those so again.
  Names SingleConstants(const Model& model, ModelOptions options) const {
    const Names parameters = ParametersOf(model);
    Names singles;
    for (const StoredTensorNote& note : model.stored) {
      if (NumElements(note.shape) == 1 && parameters.contains(note.name)) singles.insert(note.name);
    }
    if (singles.empty()) return singles;
    options.freeze.insert(options.freeze.end(), singles.begin(), singles.end());
    for (const std::string& name : ParametersOf(load(options))) singles.erase(name);
    return singles;
  }
};

JobOptions WithFirstImport(JobOptions options, bool with_loss) {
  const FirstImport* already = options.load.target<FirstImport>();
  options.load = FirstImport{already != nullptr ? already->load : options.load, with_loss};
  return options;
}

// What a fresh run would do otherwise, in phrases that follow "would".
std::vector<std::string> Differences(const Model& first, const JobOptions& options) {
  Model fresh;
  try {
    fresh = options.load(options.model);
  } catch (const InputError& error) {
    return {fmt::format("be refused ({})", error.what())};
  }
  std::vector<std::string> phrases;
  const Names old_names = ParametersOf(first);
  const Names new_names = ParametersOf(fresh);
  for (const std::string& name : new_names) {
    if (!old_names.contains(name)) phrases.push_back(fmt::format("train '{}' on its own", name));
  }
  for (const std::string& name : old_names) {
    if (new_names.contains(name)) continue;
    const auto copy = fresh.copies.find(name);
    phrases.push_back(copy == fresh.copies.end()
                          ? fmt::format("hold '{}' constant", name)
                          : fmt::format("tie '{}' to '{}'", name, copy->second.original));
  }
  if (!fresh.folds.empty() && !options.model.as_exported) phrases.push_back("need `as-exported`");
  if (phrases.empty() && fresh.fingerprint != first.fingerprint)
    phrases.push_back("tie copies of a tensor");
  return phrases;
}

}  // namespace

JobOptions AsFirstRelease(JobOptions options) {
  return WithFirstImport(std::move(options), /*with_loss=*/true);
}

bool HasFirstParameters(const JobOptions& options) {
  return options.load.target<FirstImport>() != nullptr;
}

bool HasFirstLoss(const JobOptions& options) {
  return HasFirstParameters(options) && options.load.target<FirstImport>()->with_loss;
}

std::vector<std::string> KeepFirstRelease(JobOptions& options, std::optional<int> microbatches) {
  if (!options.load) return {};  // LoadJob refuses that.
  const Job first = LoadJob(AsFirstRelease(options));
  std::vector<std::string> notices;
  if (const auto phrases = Differences(first.model, options); !phrases.empty()) {
    notices.push_back(
        fmt::format("the run keeps the parameters that it began with; a fresh run would {}",
                    fmt::join(phrases, ", ")));
    options = WithFirstImport(options, /*with_loss=*/false);
  }
  try {
    // Both have that release's masks, so only the loss can make their operators differ.
    const Job job = LoadJob(WithFirstImport(options, /*with_loss=*/false), {}, microbatches);
    if (!std::ranges::equal(job.step.operators, first.step.operators, {}, &Operator::name,
                            &Operator::name)) {
      notices.push_back(
          "the loss now takes its logits, classes and counts from the graph, so it may differ from "
          "that of the first release's steps");
    }
  } catch (const InputError& error) {
    notices.push_back(
        fmt::format("the run keeps the loss that it began with; a fresh run would be refused ({})",
                    error.what()));
    options = AsFirstRelease(options);
  }
  return notices;
}

}  // namespace partita
