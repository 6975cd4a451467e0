#pragma once

#include <string>
#include <vector>

#include "ops_info/call.h"
#include "ops_info/fused/formula.h"
#include "runtime/cuda/generated/arguments.h"

namespace partita::cuda {

// The source defines this kernel, and where the formula has sums, that one to run after it. Both
// take GeneratedArguments and blocks of kGeneratedThreads.
inline constexpr const char* kFormulaKernel = "Formula";
inline constexpr const char* kFinishKernel = "Finish";

struct GeneratedSource {
  std::string text;
  GeneratedArguments arguments = {};  // All but the addresses.
  int sums = 0;
};

// For a call of Fused.
GeneratedSource GenerateSource(const Call& call);

// The instruction's value at element `e`, where value n is the array `vn`.
std::string ExpressionOf(const Formula::Instruction& instruction);

// For a kernel that visits a formula's positions in an order of its own.
struct FormulaSource {
  // They compute each value n, as the array `vn`, from `position`, `row` and `column` on.
  std::string statements;
  int64_t width = 1;             // The most neighbours that they can take at once.
  GeneratedArguments arguments;  // All but the addresses.
};

FormulaSource SourceOfFormula(const Formula& formula, const Call& call);

struct Header {
  const char* name;
  const char* text;
};

// Those of partita's own headers that the source includes.
std::vector<Header> EmbeddedHeaders();

}  // namespace partita::cuda
