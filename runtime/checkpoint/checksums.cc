#include "runtime/checkpoint/checksums.h"

#include <absl/crc/crc32c.h>

#include <algorithm>
#include <array>

namespace partita {

uint32_t ChecksumOf(std::string_view bytes) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
}

uint32_t ChecksumOfBlock(const InputFile& file, int64_t block) {
  std::array<char, 1 << 16> window;
  absl::crc32c_t checksum{0};
  const int64_t end = std::min((block + 1) * kChecksumBlockBytes, file.size());
  for (int64_t offset = block * kChecksumBlockBytes; offset < end; offset += window.size()) {
    const size_t bytes = std::min<int64_t>(window.size(), end - offset);
    file.ReadAt(offset, window.data(), bytes);
    checksum = absl::ExtendCrc32c(checksum, {window.data(), bytes});
  }
  return static_cast<uint32_t>(checksum);
}

}  // namespace partita
