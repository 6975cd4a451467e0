#include "runtime/data/data_file.h"

#include "io/safetensors.h"
#include "runtime/data/field_checks.h"

namespace partita {

DataFile OpenTensorFile(const std::string& path, const std::vector<DataField>& fields) {
  const StoredArrays arrays = ReadSafetensors(path);
  DataFile file{path};
  for (const DataField& field : fields) {
    const auto found = arrays.find(field.name);
    if (found == arrays.end()) {
      throw InputError("{}: has no tensor '{}', only {}; save one under that name", path,
                       field.name, ListNames(arrays));
    }
    const StoredArray& array = found->second;
    RequireFit(path, {array.dtype, array.shape}, field);
    if (!file.columns.empty() && array.shape[0] != file.rows) {
      throw InputError("{}: tensor '{}' has {} rows and '{}' has {}; save as many of each", path,
                       fields[0].name, file.rows, field.name, array.shape[0]);
    }
    file.rows = array.shape[0];
    file.columns.push_back({array.offset, array.dtype});
  }
  return file;
}

void ReadRows(const InputFile& file, const Column& column, const DataField& field, int64_t first,
              int64_t count, std::byte* target) {
  const int64_t row_size = NumElements(field.row_shape);
  const int64_t size = count * row_size;
  const int64_t offset = column.offset + first * row_size * SizeOf(column.dtype);
  if (column.all_ones) {
    const std::vector<uint8_t> ones(size, 1);
    ConvertElements(ones.data(), DType::kUInt8, target, field.dtype, size);
  } else if (column.dtype == field.dtype && field.dtype != DType::kBool) {
    file.ReadAt(offset, target, size * SizeOf(field.dtype));
  } else {
    const Array stored(column.dtype, {size});
    file.ReadAt(offset, stored.data(), stored.bytes());
    ConvertElements(stored.data(), column.dtype, target, field.dtype, size);
  }
  RequireInRange(file.path(), field, first, count, target);
}

}  // namespace partita
