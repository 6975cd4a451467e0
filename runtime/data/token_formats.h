#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "graph/dtype.h"
#include "io/file.h"

namespace partita {

// What a file says of its own tokens.
struct TokenLayout {
  DType dtype = DType::kUInt16;
  int64_t offset = 0;  // The tokens fill the file from here on.
  std::string stated_by;
};

// From NumPy's header, llm.c's, or Megatron's index beside the file; nothing if there is none.
// Throws InputError if the statement cannot be read, or the file is of another length.
std::optional<TokenLayout> StatedLayout(const InputFile& file);

// Throws InputError if the file starts as one that does not hold plain tokens, such as a zip file.
void RefuseContainers(const InputFile& file);

}  // namespace partita
