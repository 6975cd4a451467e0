#pragma once

#include <cstdint>
#include <string>

#include "graph/array.h"
#include "graph/shard.h"
#include "io/file.h"

namespace partita {

// Where a dense, row-major, little-endian array lies in a file.
struct StoredArray {
  std::string path;
  int64_t offset = 0;
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string name;  // For messages.
};

// Throws InputError, naming the tensor, unless `file` holds all of its bytes.
void RequireInFile(const StoredArray& stored, const InputFile& file);

// The shard, in the stored type. However it is strided, at most 1 MiB more is held meanwhile.
// Throws InputError, naming the file and the tensor.
Array ReadShard(const StoredArray& stored, const Shard& shard);

Array ReadArray(const StoredArray& stored);

}  // namespace partita
