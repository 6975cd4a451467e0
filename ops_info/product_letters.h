#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ops_info/call.h"

namespace partita {

// The equation "a,b->c" of a MatMul or a FusedMatMul, without the letters of extent 1, which do
// not affect where an element lies.
struct ProductLetters {
  explicit ProductLetters(const Call& call);

  Shape ShapeOf(const std::string& letters) const;
  int64_t SizeOf(const std::string& letters) const { return NumElements(ShapeOf(letters)); }

  std::string a, b, c;
  std::map<char, int64_t> extents;
};

}  // namespace partita
