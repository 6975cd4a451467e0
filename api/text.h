#pragma once

// Reading what people type, and writing for them: ParseByteSize, FormatByteSize, FormatSeconds,
// Suggestion, ReadTextFile and kMaxMicrobatches.

#include <string_view>

#include "io/byte_size.h"
#include "io/file.h"
#include "io/suggestion.h"
#include "planner/explain/summary.h"
#include "program/plan/plan_check.h"

namespace partita {

inline constexpr std::string_view kVersion = "0.1.0";

}  // namespace partita
