#pragma once

#include "frontend/model.h"

namespace partita {

// Throws InputError if the options have adapters' settings, but neither a rank nor a folder.
bool WantsAdapters(const LoraOptions& options);

// Puts the adapters of `options.lora` beside a model's linear layers, whatever frontend made it.
// The model's own operators keep their names, and its weights are frozen, but for those that
// `options.unfreeze` names. `options.freeze` may name adapters too, so it applies here. Throws
// InputError.
Model WithAdapters(Model model, const ModelOptions& options);

}  // namespace partita
