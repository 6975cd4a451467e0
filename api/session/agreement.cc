#include "api/session/agreement.h"

#include <absl/strings/str_split.h>

#include <functional>

namespace partita {

Facts AgreedSettings(Command command, CommandOptions options) {
  Facts facts;
  for (const Setting& setting : SettingsOf(command, options)) {
    if (setting.is_agreed)
      facts.emplace_back(fmt::format("`{}`", setting.name), ShowWords(setting.print()));
  }
  return facts;
}

Facts FactsOf(const Job& job, const RunOptions& run) {
  Facts facts = AgreedSettings(Command::kTrain, {.run = run});
  facts.insert(facts.end(), {{"the model's fingerprint", job.model.fingerprint},
                             {"whether the model has weights",
                              fmt::to_string(!run.weights.empty() || job.model.weights)},
                             {"the batch", fmt::to_string(job.batch)},
                             {"the graph, which the data's dimensions also shape",
                              fmt::format("{:x}", std::hash<std::string>()(ToString(job.step)))}});
  return facts;
}

void RequireAgreement(const Ranks& ranks, const Facts& facts) {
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
