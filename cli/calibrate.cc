#include "api/calibration/calibrate.h"

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/output.h"

namespace partita {
namespace {

struct CalibrateFlags {
  CalibrationOptions calibration;
  bool json = false;
};

Json ToJson(const std::vector<Calibration::Measurement>& measurements) {
  Json rows = Json::array();
  for (const auto& [name, seconds, fitted_seconds] : measurements)
    rows.push_back({{"name", name}, {"seconds", seconds}, {"fitted_seconds", fitted_seconds}});
  return rows;
}

}  // namespace

Action SetUpCalibrate(CLI::App& command) {
  auto flags = std::make_shared<CalibrateFlags>();
  command.add_option("-o,--output", flags->calibration.file, "The cluster file to write")
      ->required();
  AddDeviceFlags(command, flags->calibration.device);
  AddChoice(command, "--precision", flags->calibration.precision,
            std::map<std::string, DType>{
                {"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}},
            "That of the jobs to be planned; fp32 by default");
  command
      .add_option("--seconds", flags->calibration.seconds,
                  "About how long to measure; 15 by default")
      ->check(Between(0, 3600));
  AddJsonFlag(command, flags->json);
  command.footer("Example: mpirun -np 8 partita calibrate --precision bf16 -o cluster.textproto");
  return [flags](const Ranks& ranks) {
    const Calibration result = Calibrate(ranks, flags->calibration);
    PrintResult(ranks, flags->json,
                {{"devices", result.cluster.devices},
                 {"step_error", ErrorOf(result.steps)},
                 {"steps", ToJson(result.steps)},
                 {"inside_node", ToJson(result.inside_node)},
                 {"between_nodes", ToJson(result.between_nodes)}},
                Summarize(result));
    return 0;
  };
}

}  // namespace partita
