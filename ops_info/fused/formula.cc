#include "ops_info/fused/formula.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

#include "graph/error.h"

namespace partita {
namespace {

using Instruction = Formula::Instruction;
using Kind = Instruction::Kind;

// By kind. A scalar instruction goes by its operator's name.
constexpr std::array<std::string_view, 5> kKindNames = {"", "Where", "Copy", "Constant", "Dropout"};

int ArityOf(const Instruction& instruction) {
  switch (instruction.kind) {
    case Kind::kScalar: break;
    case Kind::kWhere: return 3;
    case Kind::kConstant: return 0;
    default: return 1;
  }
#define PARTITA_IS(name) instruction.op == ScalarOp::k##name ||
  return PARTITA_UNARY_OPS(PARTITA_IS) false ? 1 : 2;
#undef PARTITA_IS
}

// Such as "Add 0 1" or "Constant 0.5".
std::string TextOf(const Instruction& instruction) {
  const std::string_view name = instruction.kind == Kind::kScalar
                                    ? NameOf(instruction.op)
                                    : kKindNames[static_cast<int>(instruction.kind)];
  if (instruction.kind == Kind::kConstant) return fmt::format("{} {}", name, instruction.constant);
  return fmt::format("{} {}", name, fmt::join(instruction.operands, " "));
}

Instruction ParseInstruction(const std::string& text, int earlier_values) {
  std::istringstream words(text);
  std::string name;
  words >> name;
  Instruction instruction;
  if (const std::optional<ScalarOp> op = ScalarOpNamed(name)) {
    instruction.op = *op;
  } else {
    const auto found = std::find(kKindNames.begin() + 1, kKindNames.end(), name);
    if (found == kKindNames.end()) throw InputError("'{}' is no instruction", text);
    instruction.kind = static_cast<Kind>(found - kKindNames.begin());
  }
  if (instruction.kind == Kind::kConstant) words >> instruction.constant;
  instruction.operands.resize(ArityOf(instruction));
  for (int& operand : instruction.operands) {
    if (words >> operand && (operand < 0 || operand >= earlier_values)) {
      throw InputError("'{}' reads a value that does not come before it", text);
    }
  }
  if (words.fail() || !words.eof()) throw InputError("'{}' has the wrong operands", text);
  return instruction;
}

void ReadResults(const Attributes& attributes, Formula& formula) {
  const std::vector<int64_t>& values = attributes.Ints("results");
  const std::vector<int64_t>& types = attributes.Ints("types");
  const std::vector<int64_t>& summed = attributes.Ints("summed");
  if (values.empty() || types.size() != values.size() || summed.size() != values.size()) {
    throw InputError("it needs results, each with a type and a choice of summing");
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const auto dtype = static_cast<DType>(types[i]);
    const bool storable =
        AccumulatorOf(dtype) == DType::kFloat32 || (dtype == DType::kBool && summed[i] == 0);
    if (!storable || values[i] < formula.inputs ||
        values[i] >= formula.inputs + std::ssize(formula.instructions)) {
      throw InputError("result {} is no instruction's value, or cannot have type {}", i, types[i]);
    }
    formula.results.push_back({static_cast<int>(values[i]), dtype, summed[i] != 0});
  }
}

}  // namespace

int Formula::Add(Instruction instruction) {
  instructions.push_back(std::move(instruction));
  return inputs + instructions.size() - 1;
}

int Formula::Apply(ScalarOp op, std::vector<int> operands) {
  return Add({Kind::kScalar, std::move(operands), op});
}

int64_t Formula::rows() const { return NumElements(std::span(shape).first(shape.size() - 1)); }

std::vector<TensorType> Formula::ResultTypes() const {
  std::vector<TensorType> types;
  for (const Result& result : results) {
    types.push_back({result.dtype, result.summed ? Shape{columns()} : shape});
  }
  return types;
}

Attributes AttributesOf(const Formula& formula) {
  std::string code;
  for (const Instruction& instruction : formula.instructions) {
    code += (code.empty() ? "" : ", ") + TextOf(instruction);
  }
  Shape values, types, summed;
  for (const Formula::Result& result : formula.results) {
    values.push_back(result.value);
    types.push_back(static_cast<int64_t>(result.dtype));
    summed.push_back(result.summed);
  }
  Attributes attributes = {{"shape", formula.shape}, {"inputs", formula.inputs},
                           {"code", code},           {"results", values},
                           {"types", types},         {"summed", summed}};
  if (const auto& dropout = formula.dropout) {
    attributes.Set("rate", dropout->rate);
    attributes.Set("mask", Shape{dropout->stream, dropout->first, dropout->run, dropout->run_pitch,
                                 dropout->batch_pitch});
  }
  return attributes;
}

Formula FormulaOf(const Attributes& attributes) {
  Formula formula{attributes.Ints("shape"), static_cast<int>(attributes.Int("inputs"))};
  if (formula.shape.empty() || formula.shape.size() > Formula::kMostDims) {
    throw InputError("{} must have 1 to {} dimensions", ToString(formula.shape),
                     Formula::kMostDims);
  }
  std::istringstream code(attributes.String("code"));
  for (std::string text; std::getline(code, text, ',');) {
    formula.Add(ParseInstruction(text, formula.inputs + formula.instructions.size()));
  }
  ReadResults(attributes, formula);
  if (formula.inputs < 1 || formula.inputs > Formula::kMostInputs ||
      formula.instructions.size() > Formula::kMostInstructions ||
      formula.results.size() > Formula::kMostResults) {
    throw InputError("a formula has 1 to {} inputs, and at most {} instructions and {} results",
                     Formula::kMostInputs, Formula::kMostInstructions, Formula::kMostResults);
  }
  if (std::ranges::count(formula.instructions, Kind::kDropout, &Instruction::kind) > 0) {
    const Shape& mask = attributes.Ints("mask");
    if (mask.size() != 5 || mask[2] < 1) throw InputError("{} is no mask", ToString(mask));
    formula.dropout = {attributes.Float("rate"), mask[0], mask[1], mask[2], mask[3], mask[4]};
  }
  return formula;
}

Call FusedCall(const Formula& formula, std::vector<TensorType> inputs) {
  return WholeCall("Fused", {AttributesOf(formula), std::move(inputs), formula.ResultTypes()});
}

}  // namespace partita
