#pragma once

namespace partita {

// An attribute of an operator that mixed precision leaves in float32, with the parameters that it
// reads. A router's have it, since rounding there would change which experts are chosen.
inline constexpr const char* kFullPrecision = "float32";

}  // namespace partita
