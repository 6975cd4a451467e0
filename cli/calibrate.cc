#include "api/calibration/calibrate.h"

#include "cli/command.h"
#include "cli/output.h"

namespace partita {
namespace {

Json ToJson(const std::vector<Calibration::Measurement>& measurements) {
  Json rows = Json::array();
  for (const auto& [name, seconds, fitted_seconds] : measurements)
    rows.push_back({{"name", name}, {"seconds", seconds}, {"fitted_seconds", fitted_seconds}});
  return rows;
}

}  // namespace

int RunCalibrate(const Ranks& ranks, const CommandOptions& options) {
  const Calibration result = Calibrate(ranks, options.calibration);
  PrintResult(ranks, options.json,
              {{"devices", result.cluster.devices},
               {"step_error", ErrorOf(result.steps)},
               {"steps", ToJson(result.steps)},
               {"inside_node", ToJson(result.inside_node)},
               {"between_nodes", ToJson(result.between_nodes)}},
              Summarize(result));
  return 0;
}

}  // namespace partita
