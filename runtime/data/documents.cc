#include "runtime/data/documents.h"

#include <algorithm>

#include "graph/arithmetic.h"

namespace partita {

DocumentPlaces Documents::Read(ColumnReader& reader, int64_t first, int64_t count) const {
  const int64_t size = count * length;
  const std::vector<int64_t> marks =
      mask ? reader.ReadInts(*mask, first, count).ToInts() : std::vector<int64_t>(size, 1);
  DocumentPlaces places{
      positions ? reader.ReadInts(*positions, first, count).ToInts() : std::vector<int64_t>(size),
      std::vector<int64_t>(size), std::vector<bool>(size)};
  for (int64_t row = 0, i = 0; row < count; ++row) {
    const auto refuse = [&](const char* tensor, int64_t value, const char* remedy) {
      throw InputError("{}: row {} of '{}' holds {} at position {}; {}", reader.source(),
                       first + row, tensor, value, i % length, remedy);
    };
    int64_t last_real_mark = 0;
    for (int64_t t = 0; t < length; ++t, ++i) {
      const bool is_real = marks[i] != 0;
      const bool is_placed = is_real && positions;
      const bool restarts = is_placed && places.positions[i] == 0;
      if (marks[i] < 0) refuse(kMaskTensor, marks[i], "store 1 for a token and 0 for padding");
      if (is_placed && places.positions[i] < 0)
        refuse(kPositionsTensor, places.positions[i], "count each document's positions from 0");
      if (is_real && marks[i] == last_real_mark && marks[i - 1] == 0 && !restarts) {
        refuse(kMaskTensor, marks[i],
               "it follows padding that lies inside a document. Pad only before or after one");
      }
      const bool begins = t == 0 || restarts || marks[i] != marks[i - 1];
      places.starts[i] = begins ? t : places.starts[i - 1];
      if (!is_placed) places.positions[i] = t - places.starts[i];
      places.is_padding[i] = !is_real;
      if (is_real) last_real_mark = marks[i];
    }
  }
  return places;
}

bool MayHoldDocuments(const std::string& source, const Columns& tensors) {
  constexpr int64_t kMostRead = 1 << 26;
  constexpr int64_t kTokensAtOnce = 1 << 16;
  ColumnReader reader(source);
  for (const auto& [name, column] : tensors) {
    if (name != kMaskTensor && name != kPositionsTensor) continue;
    if (column.shape.size() != 2 || NumElements(column.shape) > kMostRead) return true;
    const int64_t length = column.shape[1];
    const bool is_mask = name == kMaskTensor;
    const int64_t run = CeilDiv(kTokensAtOnce, std::max<int64_t>(length, 1));
    for (int64_t first = 0; first < column.shape[0]; first += run) {
      const Array rows = reader.ReadInts(column, first, std::min(run, column.shape[0] - first));
      const std::span values = rows.values<int64_t>();
      for (int64_t i = 0; i < values.size(); ++i) {
        if (values[i] != (is_mask ? 1 : i % length)) return true;
      }
    }
  }
  return false;
}

Documents FindDocuments(const std::string& source, const Columns& tensors, int64_t rows,
                        int64_t length) {
  const auto find = [&](const char* name) -> std::optional<Column> {
    const auto found = tensors.find(name);
    if (found == tensors.end()) return std::nullopt;
    const Column& column = found->second;
    if (column.shape.empty() || column.shape[0] != rows || column.RowSize() != length) {
      throw InputError("{}: the shape of '{}' is {}, but it needs a value for each token, {}",
                       source, name, ToString(column.shape), ToString(Shape{rows, length}));
    }
    return column;
  };
  return {length, find(kPositionsTensor), find(kMaskTensor)};
}

}  // namespace partita
