#include "api/inspect.h"

#include "cli/command.h"
#include "cli/output.h"

namespace partita {
namespace {

Json ToJson(const Inspection& model) {
  const auto ports = [](const std::vector<Inspection::Port>& all) {
    Json list = Json::array();
    for (const auto& [name, type] : all)
      list.push_back({{"name", name}, {"dtype", NameOf(type.dtype)}, {"shape", type.shape}});
    return list;
  };
  Json parameters = Json::array();
  for (const auto& [name, shape, trained, reason] : model.stored) {
    parameters.push_back(
        {{"name", name}, {"shape", shape}, {"trained", trained}, {"reason", reason}});
  }
  Json operators = Json::array();
  for (const auto& [name, op, factors] : model.operators)
    operators.push_back({{"name", name}, {"op", op}, {"factors", factors}});
  return {{"inputs", ports(model.inputs)},
          {"outputs", ports(model.outputs)},
          {"parameters", parameters},
          {"trained_elements", model.trained_elements},
          {"fixed_elements", model.fixed_elements},
          {"operator_counts", model.operator_counts},
          {"operators", operators},
          {"forward_flops", model.forward_flops},
          {"warnings", model.warnings}};
}

std::string ToText(const Inspection& model, bool with_operators) {
  std::string text;
  for (const auto& [name, type] : model.inputs)
    text += fmt::format("input   {}: {}\n", name, ToString(type));
  for (const auto& [name, type] : model.outputs)
    text += fmt::format("output  {}: {}\n", name, ToString(type));
  text += fmt::format("Parameters: {} trained, {} fixed\n", WithCommas(model.trained_elements),
                      WithCommas(model.fixed_elements));
  for (const auto& [name, shape, trained, reason] : model.stored) {
    text += fmt::format("  {:<8}{} {}: {}\n", trained ? "trained" : "fixed", name, ToString(shape),
                        reason);
  }
  text += fmt::format("Operators: {}, with {:.4g} GFLOP forward for this batch\n",
                      WithCommas(model.operators.size()), model.forward_flops / 1e9);
  for (const auto& [op, count] : model.operator_counts)
    text += fmt::format("  {:>6} {}\n", count, op);
  if (!with_operators) return text;
  for (const auto& [name, op, factors] : model.operators)
    text += fmt::format("{}: {} {}\n", name, op, factors);
  return text + "loss/*: the operators that the loss adds\n";
}

}  // namespace

int RunInspect(const Ranks& ranks, const CommandOptions& options) {
  Inspection model;
  ranks.Together([&] { model = Inspect(options.run.job); });
  for (const std::string& warning : model.warnings) ranks.Warn(warning);
  PrintResult(ranks, options.json, ToJson(model), ToText(model, options.lists_operators));
  return 0;
}

}  // namespace partita
