#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/array.h"

namespace partita {

// One tensor that each row of the data must supply.
struct DataField {
  std::string name;
  DType dtype = DType::kFloat32;  // The graph's.
  Shape row_shape;
  std::optional<int64_t> limit;  // Of ids or class labels: each is from 0 to one below this.
  bool is_labels = false;        // Class labels may also be -100, which the loss ignores.
};

struct DataOptions {
  std::optional<DType> token_type;  // Of ".bin" files: kUInt16, the default, or kUInt32.
};

// The shapes in the first safetensors file among `files`; none if all are token files.
std::map<std::string, Shape> PeekDataShapes(const std::vector<std::string>& files);

// Numbered rows of data. Copies are cheap, and any number of threads may read at once.
class Dataset {
 public:
  // The rows of the files in turn: ".bin" and ".txt" are tokens, any other is safetensors. Checks
  // names, types and shapes, and reads no rows. Throws InputError, naming the file.
  Dataset(const std::vector<std::string>& files, std::vector<DataField> fields,
          const DataOptions& options = {});

  // Random rows, each a function of its number and the seed: indices within their limit, normal
  // floats, and 1 for other integers and booleans, which are usually masks.
  static Dataset Synthetic(std::vector<DataField> fields, int64_t rows, uint64_t seed);

  // Rows that are in memory: an array for each field, under its name, as a file would hold them.
  // It shares their storage.
  static Dataset InMemory(const std::map<std::string, Array>& arrays,
                          std::vector<DataField> fields);

  int64_t rows() const { return rows_; }
  const std::vector<DataField>& fields() const { return fields_; }

  // [rows.size(), row shape...] in the field's type. Throws InputError, with the file, the row
  // and the value, for an index outside the field's limit.
  Array Read(std::string_view field, std::span<const int64_t> rows) const;

 private:
  // Fills the array with these rows of the field with this index.
  using Source = std::function<void(size_t, std::span<const int64_t>, const Array&)>;

  Dataset() = default;

  std::vector<DataField> fields_;
  int64_t rows_ = 0;
  Source source_;
};

}  // namespace partita
