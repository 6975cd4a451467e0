#pragma once

#include <cstdint>
#include <optional>

#include "ops_info/builder.h"

namespace partita::frontend {

// A score that is lowered this far has a probability of exactly 0 beside one that is not. Models
// write -inf, the lowest float, -1e9 or -1e4.
inline constexpr double kMaskedScore = -1e4;

struct AttentionMask {
  bool causal = false;
  Value bias;          // May be empty. Its last two dimensions broadcast to [queries, keys].
  int64_t window = 0;  // As in AttentionOptions.
};

// An equivalent mask with less in its bias, if there is one. A large causal mask or window is
// recognised from the positions that it compares, without being built.
std::optional<AttentionMask> SimplifyMask(const AttentionMask& mask, int64_t queries, int64_t keys,
                                          bool finds_windows);

// What a causal attention's own settings can take over from its bias.
struct PlaceMask {
  bool causal = false;
  int64_t window = 0;
  bool has_documents = false;
  Value bias;  // What is left. It may be empty.
};

// For self-attention in which every query sees some key, so a finite score hides one as well as an
// infinite one does. The documents are those of the input kDocumentStartsInput.
PlaceMask AsPlaceMask(Value bias, int64_t length);

// Whether the bias masks every key after a query's own, whatever else it does.
bool HidesLaterKeys(Value bias);

// Whether every query sees some key, for a constant `condition` that is `visible` at such keys.
bool NeverHidesAll(Value condition, bool visible);

}  // namespace partita::frontend
