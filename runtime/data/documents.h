#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/column.h"

namespace partita {

inline constexpr const char* kMaskTensor = "attention_mask";
inline constexpr const char* kPositionsTensor = "position_ids";

// For each token of some rows, one row after another.
struct DocumentPlaces {
  std::vector<int64_t> positions;
  std::vector<int64_t> starts;  // The place in the row of its document's first token.
  std::vector<bool> is_padding;
};

// How a file divides its rows into documents. One starts at each position of 0, and wherever the
// mask's value changes. So a run of padding is a document too.
struct Documents {
  // Throws InputError, with the row, for marks that describe no such thing.
  DocumentPlaces Read(ColumnReader& reader, int64_t first, int64_t count) const;

  int64_t length = 0;  // Of a row.
  std::optional<Column> positions;
  std::optional<Column> mask;
};

// False if each row is sure to be one whole document, which allows for faster attention.
bool MayHoldDocuments(const std::string& source, const Columns& tensors);

// Throws InputError if the positions or the mask are not `rows` rows of `length`.
Documents FindDocuments(const std::string& source, const Columns& tensors, int64_t rows,
                        int64_t length);

}  // namespace partita
