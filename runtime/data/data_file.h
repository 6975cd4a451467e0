#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/column.h"
#include "runtime/data/dataset.h"
#include "runtime/data/documents.h"
#include "runtime/data/sequences.h"

namespace partita {

// The end of a message about text that must be tokenized first.
inline constexpr const char* kHowToTokenize =
    "tokenize it with `python -m partita prepare`, or with partita.write_tokens in Python";

// What stands for a path in messages about arrays.
inline constexpr const char* kInMemory = "the data in memory";

// The rows of one file, or of arrays in memory.
struct DataFile {
  std::string path;
  int64_t rows = 0;
  std::vector<Column> columns;  // One for each field, but empty for a derived one.
  Documents documents;          // For the derived fields.
  std::optional<Sequences> sequences;

  // Reads `count` rows of a field from row `first`, in its type. It does not check their range.
  void Read(ColumnReader& reader, size_t index, const DataField& field, int64_t first,
            int64_t count, std::byte* target) const;
};

bool IsTokenFile(const std::string& path);

// The tensors of a safetensors file. The error for a file of another known kind says what to do.
Columns ReadColumns(const std::string& path);

// Looks at no more than about `sample` tokens of each tensor, unless they hold no label.
DataFile OpenTensors(const std::string& source, const Columns& tensors,
                     const std::vector<DataField>& fields, const DataOptions& options,
                     const ModelTraits& model, int64_t sample);

// Rows are windows that do not overlap, and the labels are the same windows one token later.
DataFile OpenTokenFile(const std::string& path, const std::vector<DataField>& fields,
                       const DataOptions& options, const ModelTraits& model);

}  // namespace partita
