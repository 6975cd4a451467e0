#include "ops_info/signature.h"

#include <fmt/ranges.h>

#include <utility>

namespace partita {
namespace {

std::string Print(const Signature& signature, const std::vector<Signature::Operand>& operands) {
  std::vector<std::string> printed;
  for (const Signature::Operand& operand : operands) {
    std::vector<std::string> dims;
    for (const Signature::Dim& dim : operand) {
      std::vector<std::string> names;
      for (const int f : dim) {
        const Factor& factor = signature.factors[f];
        names.push_back(factor.name + (factor.kind == FactorKind::kWhole ? "!" : ""));
      }
      dims.push_back(names.empty() ? "_" : fmt::format("{}", fmt::join(names, "*")));
    }
    printed.push_back(fmt::format("({})", fmt::join(dims, " ")));
  }
  return fmt::format("{}", fmt::join(printed, ","));
}

}  // namespace

int Signature::Add(std::string name, int64_t size, FactorKind kind) {
  factors.push_back({std::move(name), size, kind});
  return std::ssize(factors) - 1;
}

std::string ToString(const Signature& signature) {
  return Print(signature, signature.inputs) + " -> " + Print(signature, signature.outputs);
}

}  // namespace partita
