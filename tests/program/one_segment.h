#pragma once

#include "program/lower/program_builder.h"
#include "runtime/executor.h"

namespace partita {

// Begins the least program that an executor runs: one segment, for one micro-batch.
inline ProgramBuilder StartOneSegment(int rank) {
  ProgramBuilder builder(rank);
  Program& program = builder.program();
  program.settings = builder.NewPersistent(sizeof(Executor::Settings), MemoryKind::kOptimizer);
  program.totals = builder.NewPersistent(sizeof(Executor::Totals), MemoryKind::kOptimizer);
  program.seed = builder.NewPersistent(sizeof(double), MemoryKind::kOptimizer);
  program.first_rows = {0};
  program.schedule = {{0, 0}};
  builder.StartSegment(Phase::kForward);
  return builder;
}

}  // namespace partita
