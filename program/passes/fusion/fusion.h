#pragma once

#include <span>

#include "program/program.h"

namespace partita {

// Joins a program's kernels into fused ones; see docs/fusion.md. It comes before ReuseInputs, while
// most buffers still have one writer.
//
// `exposed` names the buffers that only some ranks of a stage go on to read. Nothing is fused
// through them, so that ranks which repeat a computation fuse it alike, and get the same bits.
void Fuse(Program& program, std::span<const BufferId> exposed);

}  // namespace partita
