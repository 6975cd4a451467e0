#pragma once

// In self-attention, the queries' factor also splits the keys and the values. A kernel still needs
// all the keys that its queries see, so such a call is lowered to several, with traffic between.

#include "ops_info/step/operator_kind.h"

namespace partita {

// Operands of attention are [batch, sequence, heads, width].
inline constexpr int kTokensDim = 1;
inline constexpr int kHeadsDim = 2;

// For a kind of Attention. It changes nothing unless the keys' sequence is factored as the
// queries'.
void PairKeysWithQueries(OperatorKind& kind);

// The factor of a kind's node that is so paired, or kNone.
int PairedSequenceOf(const OperatorKind& kind, NodeId n);

}  // namespace partita
