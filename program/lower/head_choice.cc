#include "program/lower/head_choice.h"

#include <fmt/format.h>

namespace partita {

std::optional<Head> HeadForBlocks(const StepGraph& step, const LoweringOptions& options) {
  return options.fuse && !options.store_everything ? FindHead(step) : std::nullopt;
}

std::string ObstacleToBlocks(const StepGraph& step, const Head& head, const Plan& plan) {
  const std::string& name = step.operators[head.product].name;
  const OperatorPlan& product = plan.operators[head.product];
  for (OperatorId op = head.product; op <= head.Last(); ++op) {
    if ((head.Has(op) || head.IsFollowedBy(op)) && plan.operators[op].chunk != product.chunk)
      return fmt::format("{} is in another chunk than {}", step.operators[op].name, name);
  }
  const OperatorKind& kind = step.KindOf(head.product);
  const Layout logits = kind.factors().OutputLayout(product.strategy, 0);
  if (logits.PartialAxes() != 0) return fmt::format("{} splits its sum", name);
  const Mesh& mesh = plan.devices.stages()[plan.StageOf(head.product)].mesh;
  if (CutsOf(logits, std::ssize(kind.OutputType(0).factors) - 1, mesh) > head.classes)
    return fmt::format("{} leaves a rank without classes", name);
  for (const auto [op, index] : head.logit_readers) {
    if (step.KindOf(op).factors().InputLayout(plan.operators[op].strategy, index) != logits)
      return fmt::format("{} splits them in another way than {}", step.operators[op].name, name);
  }
  return "";
}

}  // namespace partita
