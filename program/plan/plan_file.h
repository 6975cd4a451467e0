#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ops_info/step/step_graph.h"
#include "program/plan/plan.h"

namespace partita {

// What a stored plan is for. It serves any optimizer and any cluster.
struct PlanSubject {
  std::string model;
  std::string fingerprint;
  int ranks = 1;
  int64_t batch = 1;
  std::string loss;
  std::string precision;
};

// In the format of proto/plan.proto.
std::string PrintPlan(const Plan& plan, const StepGraph& step, const PlanSubject& subject);

// Throws InputError, naming `source`, if the plan is for another subject, which it names the
// difference to, or is not legal.
Plan ParsePlan(const std::string& text, const std::string& source, const StepGraph& step,
               const PlanSubject& subject);

// The micro-batch count of a stored plan, which the graph of a model with coupled rows depends on.
int StoredMicrobatches(const std::string& text, const std::string& source);
// Whether the graph that it was made for had an input of this name.
bool StoredWithInput(const std::string& text, const std::string& source, std::string_view input);
// Whether it had an operator whose name begins so.
bool StoredWithScope(const std::string& text, const std::string& source, std::string_view scope);

}  // namespace partita
