// Holds the GPU presets against published measurements, or fits them. See docs/cost-model.md.

#include <fmt/format.h>

#include <cstdio>
#include <set>

#include "benchmarks/fit/constants.h"
#include "benchmarks/fit/scores.h"
#include "graph/error.h"

namespace partita {
namespace {

constexpr double kMostRegret = 0.08;
constexpr std::string_view kUsage = R"(usage: fit MODE FOLDER
FOLDER holds runs.csv and collectives.csv. MODE is one of:
  check      the built-in presets' errors against their targets
  rows       the same, with each measurement's error
  fit        fits the constants, and prints them with their errors
  leave-out  the same, then the errors on each source when it is left out of the fit)";

// True if all targets are met.
bool Report(const std::vector<Measurement>& measurements, const Presets& presets, bool each_row) {
  const std::vector<double> ratios = Ratios(measurements, presets);
  for (size_t i = 0; each_row && i < ratios.size(); ++i) {
    fmt::println("{:+6.1f}%  {}", 100 * (ratios[i] - 1), measurements[i].name);
  }
  int passed = 0;
  int failed = 0;
  const auto judge = [&](bool met, const std::string& figures) {
    ++(met ? passed : failed);
    fmt::println("{:5} {}", met ? "ok" : "FAIL", figures);
  };
  for (const Score& score : Scores(measurements, ratios))
    judge(score.MeetsTarget(), score.Figures());
  for (const auto& [sweep, regret] : Regrets(measurements, ratios)) {
    judge(regret <= kMostRegret,
          fmt::format("{}: the layout predicted fastest ran {:.1f}% behind the best", sweep,
                      100 * regret));
  }
  fmt::println("{} passed, {} failed", passed, failed);
  return failed == 0;
}

Presets FitAndPrint(const Presets& presets, const std::vector<Constant>& constants,
                    const std::vector<Measurement>& measurements, bool leave_out) {
  Presets fitted = Fit(presets, constants, measurements);
  for (const Constant& constant : constants) {
    fmt::println("{:5} {:36} {:<9.3g} prior {:.3g}", constant.gpus.empty() ? "both" : constant.gpus,
                 constant.field, constant.place(fitted.lower_bound(constant.gpus)->second),
                 constant.prior);
  }
  std::set<std::string> seen;
  for (const Measurement& one : measurements) {
    if (!leave_out || !seen.insert(one.source).second) continue;
    const Presets blind = Fit(presets, constants, measurements, one.source);
    for (const Score& score : Scores(measurements, Ratios(measurements, blind), one.source)) {
      fmt::println("fitted without {}, on its {}", one.source, score.Figures());
    }
  }
  return fitted;
}

bool Run(const std::vector<std::string>& arguments) {
  const std::set<std::string> modes = {"check", "rows", "fit", "leave-out"};
  if (arguments.size() != 2 || !modes.contains(arguments[0])) throw InputError("{}", kUsage);
  const std::string& mode = arguments[0];
  const std::vector<Measurement> collectives = ReadCollectives(arguments[1] + "/collectives.csv");
  std::vector<Measurement> runs = ReadRuns(arguments[1] + "/runs.csv");
  Presets presets = GpuPresets();
  if (mode == "fit" || mode == "leave-out") {
    presets = FitAndPrint(presets, LinkConstants(), collectives, mode == "leave-out");
    presets = FitAndPrint(presets, DeviceConstants(), runs, mode == "leave-out");
  }
  runs.insert(runs.end(), collectives.begin(), collectives.end());
  return Report(runs, presets, mode != "check");
}

}  // namespace
}  // namespace partita

int main(int argc, char** argv) {
  try {
    return partita::Run({argv + 1, argv + argc}) ? 0 : 1;
  } catch (const partita::InputError& error) {
    fmt::println(stderr, "{}", error.what());
    return 2;
  }
}
