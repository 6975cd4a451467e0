#include "api/train/step_figures.h"

#include <algorithm>
#include <iterator>

namespace partita {

Figures FiguresOf(const Evaluation& evaluation) {
  Figures figures = {{"eval_loss", evaluation.loss}};
  if (evaluation.accuracy) figures.emplace_back("eval_accuracy", *evaluation.accuracy);
  return figures;
}

Figures FiguresOf(const StepReport& report, const std::optional<Evaluation>& evaluation) {
  Figures figures = {{"loss", report.loss},
                     {"grad_norm", report.gradient_norm},
                     {"lr", report.learning_rate},
                     {"seconds", report.seconds}};
  if (const std::optional<RoutingReport>& routing = report.routing) {
    figures.insert(figures.end(), {{"balance_loss", routing->balance_loss},
                                   {"fullest_expert", routing->fullest_expert},
                                   {"emptiest_expert", routing->emptiest_expert},
                                   {"rounds", routing->rounds}});
  }
  if (evaluation) std::ranges::move(FiguresOf(*evaluation), std::back_inserter(figures));
  return figures;
}

}  // namespace partita
