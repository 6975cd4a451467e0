#pragma once

#include <cstdint>
#include <string_view>

#include "io/file.h"

namespace partita {

// Files have a checksum for each block, so that a rank checks only the parts that it reads.
inline constexpr int64_t kChecksumBlockBytes = int64_t{1} << 22;

inline int64_t CountChecksumBlocks(int64_t bytes) {
  return bytes / kChecksumBlockBytes + (bytes % kChecksumBlockBytes > 0 ? 1 : 0);
}

// Both are CRC-32C.
uint32_t ChecksumOf(std::string_view bytes);
uint32_t ChecksumOfBlock(const InputFile& file, int64_t block);

}  // namespace partita
