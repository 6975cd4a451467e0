#include "api/check.h"

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/output.h"

namespace partita {
namespace {

struct CheckFlags {
  RunOptions run;
  CheckOptions check;
  bool json = false;
};

void AddToleranceFlags(CLI::App& command, Tolerances& tolerances) {
  const Tolerances usual;
  command.option_defaults()->group("Tolerances");
  command
      .add_option_function<double>(
          "--tolerance",
          [&](double value) {
            tolerances.float16 = tolerances.bfloat16 = value;
            tolerances.float32 = tolerances.float64 = value;
          },
          fmt::format("By default {:g} for fp16, {:g} for bf16, {:g} for fp32 and {:g} for fp64",
                      usual.float16, usual.bfloat16, usual.float32, usual.float64))
      ->check(Between(0, kHuge));
  command
      .add_option("--integer-tolerance", tolerances.integer,
                  "The share of an integer tensor that may differ; 0 by default")
      ->check(Between(0, 1));
  command
      .add_option("--batch-norm-tolerance", tolerances.batch_norm,
                  "In 16 bits, for the gradients of all parameters before a BatchNorm, together")
      ->check(Between(0, kHuge));
  command
      .add_option("--floor", tolerances.floor,
                  "A smaller gradient counts as this share of the largest; 0.001 by default, or "
                  "0.01 in 16 bits")
      ->check(Between(0, 1));
  command.option_defaults()->group("OPTIONS");
}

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

std::string ToText(const Verdict& verdict) {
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
    text += fmt::format(
        "  rounding tipped near ties, and the truth follows; without that, {:.1e} "
        "in {}\n",
        plain->error, plain->tensor);
  }
  return text;
}

std::string ToText(const CheckReport& report, DType precision) {
  std::string text = fmt::format(
      "{} against fp64 on one rank\nweights: {}\ninputs:  {}\n\n"
      "plan       result   tensors    error tolerance  worst tensor\n",
      NameOfPrecision(precision), report.weights, report.inputs);
  for (const Verdict& verdict : report.verdicts) text += ToText(verdict);
  return text;
}

}  // namespace

Action SetUpCheck(CLI::App& command) {
  auto flags = std::make_shared<CheckFlags>();
  AddRunFlags(command, flags->run);
  AddDataFlags(command, flags->check.data, flags->run);
  command.get_option("--data")->required(false);
  AddToleranceFlags(command, flags->check.tolerances);
  AddJsonFlag(command, flags->json);
  command.footer("Example: mpirun -np 4 partita check model.onnx --batch 8 --precision bf16");
  return [flags](const Ranks& ranks) {
    const CheckReport report = Check(ranks, flags->run, flags->check);
    PrintResult(ranks, flags->json, ToJson(report), ToText(report, flags->run.job.precision));
    return report.passed ? 0 : 1;
  };
}

}  // namespace partita
