#pragma once

#include <cstdint>
#include <string>

#include "graph/array.h"
#include "graph/shard.h"
#include "io/file.h"

namespace partita {

// Floats of 8 bits, which only quantised weights have. They are read as their bytes.
enum class ByteFloat : uint8_t { kNo, kE4M3, kE8M0 };

// Where a dense, row-major, little-endian array lies in a file.
struct StoredArray {
  std::string path;
  int64_t offset = 0;
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string name;                       // For messages.
  ByteFloat byte_float = ByteFloat::kNo;  // With one, `dtype` is kUInt8.
};

// Throws InputError, naming the tensor, unless `file` holds all of its bytes.
void RequireInFile(const StoredArray& stored, const InputFile& file);

// The shard, in the stored type. However it is strided, at most 1 MiB more is held meanwhile.
// Throws InputError, naming the file and the tensor.
Array ReadShard(const StoredArray& stored, const Shard& shard);

Array ReadArray(const StoredArray& stored);

}  // namespace partita
