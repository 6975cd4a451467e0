#pragma once

#include <string>
#include <vector>

#include "planner/request.h"

namespace partita {

// One pin, as a file or a program gives it.
struct PinRule {
  std::vector<std::string> patterns;
  std::vector<int> ranks;
  std::string strategy;
};

struct PinRules {
  std::string source;  // For messages.
  std::vector<PinRule> rules;
  std::vector<int> default_ranks;
};

// Throws InputError, naming `source`.
PinRules ParsePins(const std::string& text, const std::string& source);

// A pattern matches an operator by its own name, or by that of a parameter that it reads. Throws
// InputError for a pattern that matches nothing, and for pins that contradict each other.
Pins ResolvePins(const PinRules& rules, const StepGraph& step, int ranks);

// The operators that a glob names, or that read a parameter that it names. Throws InputError if
// there is none.
std::vector<OperatorId> OperatorsMatching(const std::string& pattern, const StepGraph& step);

}  // namespace partita
