#include "api/agreement.h"

#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <functional>

namespace partita {

Facts FactsOf(const Job& job, const RunOptions& run) {
  const JobOptions& options = job.options;
  const bool is_adamw = options.optimizer == JobOptions::Optimizer::kAdamW;
  return {{"the model's fingerprint", job.model.fingerprint},
          {"--batch", fmt::to_string(job.batch)},
          {"--loss", NameOfLoss(options.loss.kind)},
          {"--precision", NameOfPrecision(options.precision)},
          {"--optimizer", is_adamw ? "adamw" : "sgd"},
          {"--momentum", fmt::to_string(options.momentum)},
          {"--clip", fmt::to_string(options.clip)},
          {"--no-decay", fmt::to_string(options.no_decay)},
          {"--seed", fmt::to_string(run.seed)},
          {"--weights", run.weights},
          {"--plan", run.planning.plan_file},
          {"--strategy", ToString(run.planning.search.strategy)},
          {"--cluster", run.planning.cluster},
          {"--network", fmt::to_string(run.planning.network_gbit.value_or(0))},
          {"--without overlap", fmt::to_string(!run.planning.overlap)},
          {"--tf32", fmt::to_string(options.tf32)},
          {"--deterministic", fmt::to_string(options.deterministic)},
          {"--without fusion", fmt::to_string(!options.fuse)},
          {"the graph, which dimensions, --dropout, --freeze and --label-smoothing shape",
           fmt::format("{:x}", std::hash<std::string>()(ToString(job.step)))}};
}

void RequireAgreement(const Ranks& ranks, const Facts& facts) {
  if (ranks.world().size() == 1) return;
  std::string mine;
  for (const auto& [name, value] : facts) mine += value + '\0';
  const std::string of_first = ranks.OnFirst([&] { return mine; });
  const std::vector<std::string> values = absl::StrSplit(of_first, '\0');
  ranks.Together([&] {
    for (size_t i = 0; i < facts.size(); ++i) {
      if (facts[i].second == values.at(i)) continue;
      throw InputError(
          "the ranks disagree on {}: {} on rank 0, but {} on rank {}. Give every node the same "
          "command and files",
          facts[i].first, values[i], facts[i].second, ranks.world().rank());
    }
  });
}

}  // namespace partita
