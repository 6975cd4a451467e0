#pragma once

namespace partita {

// The StoredTensorNote::reason by which the migration of stored files knows these tensors.
inline constexpr const char* kClassWeightsReason = "a loss's weights for its classes";

}  // namespace partita
