#pragma once

#include <set>
#include <span>

#include "program/program.h"

namespace partita {

// Turns each product that is marked for FP8 into an Fp8MatMul, and adds the steps that quantise its
// factors. It follows Fuse. With `fuse`, a formula quantises its own results.
//
// `steady` are buffers that stay the same from their first use to the update. Their copies in FP8
// are persistent, and made by steps that are marked `once`.
void QuantizeProducts(Program& program, std::span<const BufferId> exposed, bool fuse,
                      const std::set<BufferId>& steady);

}  // namespace partita
