#include "ops_info/ops/equation.h"

#include <algorithm>

#include "graph/error.h"

namespace partita {
namespace {

bool IsLetter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

}  // namespace

Equation ParseEquation(std::string_view text) {
  const size_t arrow = text.find("->");
  if (arrow == std::string_view::npos) throw InputError("the equation '{}' has no '->'", text);
  const std::string_view left = text.substr(0, arrow);
  Equation equation{.inputs = {""}};
  for (const char c : left) {
    if (c == ',') {
      equation.inputs.emplace_back();
    } else if (IsLetter(c)) {
      equation.inputs.back() += c;
    } else if (c != ' ') {
      throw InputError("in the equation '{}', '{}' is not a letter", text, c);
    }
  }
  for (const char c : text.substr(arrow + 2)) {
    if (c == ' ') continue;
    if (!IsLetter(c) || !HasLetter(left, c)) {
      throw InputError("in the equation '{}', the output's '{}' is no input's letter", text, c);
    }
    if (HasLetter(equation.output, c)) {
      throw InputError("in the equation '{}', the output has '{}' twice", text, c);
    }
    equation.output += c;
  }
  return equation;
}

}  // namespace partita
