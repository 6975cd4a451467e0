#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graph/array.h"
#include "io/file.h"
#include "io/stored_array.h"

namespace partita {

using StoredArrays = std::map<std::string, StoredArray>;

// Reads only the header, and checks that its tensors fill the rest of the file exactly. Throws
// InputError, naming the file and any tensor at fault.
StoredArrays ReadSafetensors(const std::string& path, bool allows_byte_floats = false);

// The first few names, quoted, for a message about one that is missing.
std::string ListNames(const StoredArrays& arrays);

// Streams tensors to a file, which appears on Commit or not at all.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    DType dtype = DType::kFloat32;
    Shape shape;
  };

  SafetensorsWriter(const std::string& path, std::vector<Entry> entries,
                    const std::map<std::string, std::string>& metadata = {});

  // Writes the next elements of a tensor, all of them or some rows, converted to its type.
  // Tensors may come in any order.
  void Append(const std::string& name, const Array& values);
  // Every tensor must be complete.
  void Commit();

 private:
  struct Unwritten {
    DType dtype;
    int64_t begin;  // Bytes, from the end of the header.
    int64_t end;
  };

  AtomicFile file_;
  int64_t data_offset_ = 0;
  std::map<std::string, Unwritten> unwritten_;
};

// For arrays that are all in memory.
void WriteSafetensors(const std::string& path, const std::map<std::string, Array>& arrays);

}  // namespace partita
