#pragma once

#include <string>
#include <utility>
#include <vector>

#include "api/evaluate.h"
#include "api/trainer.h"

namespace partita {

// What a run logs, under the names that the metrics file and TensorBoard share.
using Figures = std::vector<std::pair<std::string, double>>;

Figures FiguresOf(const Evaluation& evaluation);
Figures FiguresOf(const StepReport& report, const std::optional<Evaluation>& evaluation);

}  // namespace partita
