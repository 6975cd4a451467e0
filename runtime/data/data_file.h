#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "io/file.h"
#include "runtime/data/dataset.h"

namespace partita {

// Where one field's rows lie, back to back, in a file.
struct Column {
  int64_t offset = 0;
  DType dtype = DType::kFloat32;
  bool all_ones = false;  // The file does not hold it: the attention mask of unpadded tokens.
};

struct DataFile {
  std::string path;
  int64_t rows = 0;
  std::vector<Column> columns;  // One for each field.
};

bool IsTokenFile(const std::string& path);

DataFile OpenTensorFile(const std::string& path, const std::vector<DataField>& fields);

// Rows are windows that do not overlap, and the labels are the same windows one token later.
DataFile OpenTokenFile(const std::string& path, const std::vector<DataField>& fields,
                       const DataOptions& options);

// Reads `count` rows from row `first` of the file, in the field's type, and checks their range.
void ReadRows(const InputFile& file, const Column& column, const DataField& field, int64_t first,
              int64_t count, std::byte* target);

}  // namespace partita
