#include "api/evaluate.h"
#include "cli/command.h"
#include "cli/output.h"

namespace partita {

int RunEval(const Ranks& ranks, const CommandOptions& options) {
  ProgressLine line;
  const Evaluation result = Evaluate(ranks, options.run, options.eval.data,
                                     options.eval.outputs_file, [&](int64_t done, int64_t all) {
                                       line.Show(fmt::format("row {}/{}", done, all), done == all);
                                     });
  PrintResult(ranks, options.json,
              {{"loss", result.loss},
               {"accuracy", result.accuracy ? Json(*result.accuracy) : Json()},
               {"rows", result.rows},
               {"count", result.count}},
              Describe(result) + "\n");
  return 0;
}

}  // namespace partita
