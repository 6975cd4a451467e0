#include "graph/dtype.h"

#include <array>

namespace partita {
namespace {

struct Facts {
  std::string_view name;
  int64_t size;
};

// In the order of the enumeration.
constexpr std::array<Facts, 13> kFacts = {{{"float16", 2},
                                           {"bfloat16", 2},
                                           {"float32", 4},
                                           {"float64", 8},
                                           {"int8", 1},
                                           {"int16", 2},
                                           {"int32", 4},
                                           {"int64", 8},
                                           {"uint8", 1},
                                           {"uint16", 2},
                                           {"uint32", 4},
                                           {"uint64", 8},
                                           {"bool", 1}}};

}  // namespace

int64_t SizeOf(DType dtype) { return kFacts[static_cast<int>(dtype)].size; }

std::string_view NameOf(DType dtype) { return kFacts[static_cast<int>(dtype)].name; }

}  // namespace partita
