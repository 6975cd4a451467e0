#include "frontend/assumed_starts.h"

#include <utility>

#include "frontend/passes/parameter_roles.h"

namespace partita {

ModelLoader WithAssumedStarts(ModelLoader load) {
  if (!load) return load;
  return [load = std::move(load)](const ModelOptions& options) {
    Model model = load(options);
    model.initializations.merge(frontend::InitializationsByUse(model.graph));
    return model;
  };
}

}  // namespace partita
