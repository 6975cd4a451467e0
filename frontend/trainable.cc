#include "frontend/trainable.h"

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/stored_forms.h"

namespace partita {
namespace {

// The parameters that a gradient could update, by name.
std::map<std::string, Tensor*> Candidates(Graph& graph) {
  std::map<std::string, Tensor*> candidates;
  for (const TensorId id : graph.TensorsOfKind(TensorKind::kParameter)) {
    candidates[graph.tensors[id].name] = &graph.tensors[id];
  }
  for (const StateUpdate& update : graph.updates) {
    candidates.erase(graph.tensors[update.parameter].name);
  }
  return candidates;
}

void SetTrained(const std::vector<std::string>& patterns, bool trained, Model& model) {
  const std::string_view setting = trained ? "`unfreeze`" : "`freeze`";
  const std::map<std::string, Tensor*> candidates = Candidates(model.graph);
  for (const std::string& pattern : patterns) {
    bool matched = false;
    for (StoredTensorNote& note : model.stored) {
      if (!NamesParameter(pattern, model, note.name, setting)) continue;
      matched = true;
      const auto candidate = candidates.find(note.name);
      if (candidate == candidates.end() || note.trained == trained) continue;
      candidate->second->trainable = note.trained = trained;
      note.reason = fmt::format("{} {}", setting, pattern);
    }
    if (!matched) {
      throw InputError("{}: {} '{}' matches no tensor's whole name; `partita inspect` lists them",
                       model.path, setting, pattern);
    }
  }
}

}  // namespace

void ApplyFreezing(const ModelOptions& options, Model& model) {
  SetTrained(options.freeze, false, model);
  SetTrained(options.unfreeze, true, model);
}

}  // namespace partita
