#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace partita {

// Reads a size such as "900MB", "40GiB", "40gb", "1.5 G" or "4096". A unit with an "i" is a power
// of 1,024, any other of 1,000. Throws InputError unless it comes to a byte or more.
int64_t ParseByteSize(std::string_view text);

// In powers of 1,000, such as "12.3 GB".
std::string FormatByteSize(double bytes);

}  // namespace partita
