#include "api/evaluate.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "cli/output.h"

namespace partita {
namespace {

struct EvalFlags {
  RunOptions run;
  DataFiles data;
  std::string outputs;
  bool json = false;
};

}  // namespace

Action SetUpEval(CLI::App& command) {
  auto flags = std::make_shared<EvalFlags>();
  AddRunFlags(command, flags->run);
  AddDataFlags(command, flags->data, flags->run);
  command.add_option("--outputs", flags->outputs,
                     "Write the model's outputs to this safetensors file");
  AddJsonFlag(command, flags->json);
  command.footer(
      "Example: partita eval model.onnx --weights weights.safetensors --data test.safetensors "
      "--batch 256");
  return [flags](const Ranks& ranks) {
    ProgressLine line;
    const Evaluation result =
        Evaluate(ranks, flags->run, flags->data, flags->outputs, [&](int64_t done, int64_t all) {
          line.Show(fmt::format("row {}/{}", done, all), done == all);
        });
    PrintResult(ranks, flags->json,
                {{"loss", result.loss},
                 {"accuracy", result.accuracy ? Json(*result.accuracy) : Json()},
                 {"rows", result.rows},
                 {"count", result.count}},
                Describe(result) + "\n");
    return 0;
  };
}

}  // namespace partita
