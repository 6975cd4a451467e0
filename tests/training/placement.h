#pragma once

#include <functional>
#include <string>
#include <vector>

#include "program/plan/plan.h"

namespace partita {

// A plan written by hand. Operators are named by globs, and split the batch unless a cut says
// otherwise.
struct Placement {
  // The mesh's axes take the factors of one dimension of one input in turn.
  struct Cut {
    std::string operators;
    int input = 0;
    int dim = kNone;  // Without one, the operators are replicated.
  };

  std::vector<Mesh> meshes = {Mesh()};  // For each stage. Ranks are dealt out in order.
  std::vector<Cut> cuts;
  // The first operator of each chunk but the first. Chunks go round the stages.
  std::vector<std::string> chunk_starts;
  int microbatches = 1;
  ScheduleKind schedule = ScheduleKind::k1F1B;
  Recompute recompute = Recompute::kNone;
  // Changes the operators' plans, before each parameter takes its first reader's layout.
  std::function<void(const StepGraph&, Plan&)> edit;

  int ranks() const;
};

Plan Place(const StepGraph& step, const Placement& placement);

// Every layout of so many factors, with every order of the axes that share one.
std::vector<Layout> AllLayouts(const Mesh& mesh, int factors, bool with_partial);

}  // namespace partita
