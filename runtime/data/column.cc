#include "runtime/data/column.h"

#include <vector>

namespace partita {

void ColumnReader::Read(const Column& column, int64_t first, int64_t count, DType dtype,
                        std::byte* target) {
  const int64_t size = count * column.RowSize();
  const int64_t offset = column.offset + first * column.RowSize() * SizeOf(column.dtype);
  if (column.all_ones) {
    const std::vector<uint8_t> ones(size, 1);
    return ConvertElements(ones.data(), DType::kUInt8, target, dtype, size);
  }
  if (column.in_memory)
    return ConvertElements(column.in_memory->data() + offset, column.dtype, target, dtype, size);
  if (!file_) file_.emplace(source_);
  if (column.dtype == dtype && dtype != DType::kBool)
    return file_->ReadAt(offset, target, size * SizeOf(dtype));
  const Array stored(column.dtype, {size});
  file_->ReadAt(offset, stored.data(), stored.bytes());
  ConvertElements(stored.data(), column.dtype, target, dtype, size);
}

Array ColumnReader::ReadInts(const Column& column, int64_t first, int64_t count) {
  Array values(DType::kInt64, {count, column.RowSize()});
  Read(column, first, count, DType::kInt64, values.data());
  return values;
}

}  // namespace partita
