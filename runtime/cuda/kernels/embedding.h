#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/indexing.h"

namespace partita::cuda {

int64_t EmbeddingGradWorkspaceBytes(const GatherShape& shape);

// GatherGradInto if `into`, else GatherGrad, for a table whose rows are whole packs of dy's type.
// In place, it touches only the rows that were picked.
void LaunchEmbeddingGrad(const Operands& operands, const GatherShape& shape, bool into);

}  // namespace partita::cuda
