#pragma once

#include <cstdint>
#include <string_view>

namespace partita {

// FNV-1a. Unlike std::hash, it is the same in every build, so stored results may depend on it.
constexpr uint64_t StableHash(std::string_view text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

}  // namespace partita
