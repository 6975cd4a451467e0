#pragma once

#include <functional>

#include "frontend/model.h"

namespace partita {

using ModelLoader = std::function<Model(const ModelOptions&)>;

// For a job that only times or compares steps, where any sensible weights do. A parameter whose
// start is not known gets one that suits its use.
ModelLoader WithAssumedStarts(ModelLoader load);

}  // namespace partita
