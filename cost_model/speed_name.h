#pragma once

#include <string_view>

#include "ops_info/call.h"

namespace partita {

// The name under which a device lists a call's speed. It is the operator's, but for 3x3
// convolutions over many channels: Winograd's algorithm gives them another speed altogether.
std::string_view SpeedName(std::string_view op, const OpTypes& types);

}  // namespace partita
