#include "api/check.h"

#include "cli/command.h"
#include "cli/output.h"

namespace partita {
namespace {

Json ToJson(const std::optional<Difference>& difference) {
  if (!difference) return {};
  return {{"tensor", difference->tensor},
          {"operator", difference->source},
          {"error", difference->error},
          {"tolerance", difference->tolerance}};
}

Json ToJson(const CheckReport& report) {
  Json configurations = Json::array();
  for (const Verdict& verdict : report.verdicts) {
    if (!verdict.skipped.empty()) {
      configurations.push_back({{"name", verdict.configuration}, {"skipped", verdict.skipped}});
      continue;
    }
    configurations.push_back(
        {{"name", verdict.configuration},
         {"passed", !verdict.first_mismatch},
         {"compared", verdict.compared},
         {"worst", ToJson(verdict.worst)},
         {"first_mismatch", ToJson(verdict.first_mismatch)},
         {"worst_with_other_branches", ToJson(verdict.worst_with_other_branches)}});
  }
  return {{"passed", report.passed},
          {"weights", report.weights},
          {"inputs", report.inputs},
          {"configurations", configurations}};
}

std::string ToText(const Verdict& verdict, bool fp8) {
  if (!verdict.skipped.empty())
    return fmt::format("{:<10} skipped: {}\n", verdict.configuration, verdict.skipped);
  std::string text =
      fmt::format("{:<10} {:<8} {:>7} {:>8.1e} {:>9g}  {}\n", verdict.configuration,
                  verdict.first_mismatch ? "MISMATCH" : "ok", verdict.compared, verdict.worst.error,
                  verdict.worst.tolerance, verdict.worst.tensor);
  if (const auto& first = verdict.first_mismatch) {
    text += fmt::format("  first to differ: {}: {} is off by {:.1e}\n", first->source,
                        first->tensor, first->error);
  } else if (const auto& plain = verdict.worst_with_other_branches) {
    text += fmt::format("  {}, and the truth follows; without that, {:.1e} in {}\n",
                        fp8 ? "factors are rounded to FP8" : "rounding tipped near ties",
                        plain->error, plain->tensor);
  }
  return text;
}

std::string ToText(const CheckReport& report, const JobOptions& job) {
  std::string text = fmt::format(
      "{} against fp64 on one rank\nweights: {}\ninputs:  {}\n\n"
      "plan       result   tensors    error tolerance  worst tensor\n",
      PrecisionOf(job), report.weights, report.inputs);
  for (const Verdict& verdict : report.verdicts) text += ToText(verdict, job.fp8);
  return text;
}

}  // namespace

int RunCheck(const Ranks& ranks, const CommandOptions& options) {
  const CheckReport report = Check(ranks, options.run, options.check);
  PrintResult(ranks, options.json, ToJson(report), ToText(report, options.run.job));
  return report.passed ? 0 : 1;
}

}  // namespace partita
