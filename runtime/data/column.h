#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "graph/array.h"
#include "io/file.h"

namespace partita {

// Where one tensor's rows lie, back to back, in a file or in memory.
struct Column {
  int64_t offset = 0;
  DType dtype = DType::kFloat32;
  Shape shape;            // Rows first.
  bool all_ones = false;  // Nothing holds it: the attention mask of unpadded tokens.
  std::optional<Array> in_memory;

  int64_t RowSize() const { return NumElements({shape.begin() + 1, shape.end()}); }
};

using Columns = std::map<std::string, Column>;

// Reads the columns of one source. It opens the file when it first needs to.
class ColumnReader {
 public:
  explicit ColumnReader(std::string source) : source_(std::move(source)) {}

  const std::string& source() const { return source_; }

  // `count` rows from row `first`, converted to `dtype`.
  void Read(const Column& column, int64_t first, int64_t count, DType dtype, std::byte* target);
  Array ReadInts(const Column& column, int64_t first, int64_t count);

 private:
  std::string source_;
  std::optional<InputFile> file_;
};

}  // namespace partita
