#include "runtime/data/data_file.h"

#include <algorithm>
#include <span>

#include "io/safetensors.h"

namespace partita {
namespace {

// As kIgnoredLabel, which the loss skips.
constexpr int64_t kNoLabel = -100;

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// Wider integers do not serve as floats, since class labels would pass for a regression's targets.
bool Serves(DType stored, DType wanted) {
  if (!IsFloat(wanted)) return !IsFloat(stored);
  return IsFloat(stored) || stored == DType::kUInt8 || stored == DType::kBool;
}

void RequireFit(const StoredArray& array, const DataField& field) {
  const std::string place = fmt::format("{}: tensor '{}' is {}", array.path, array.name,
                                        ToString(TensorType{array.dtype, array.shape}));
  if (!Serves(array.dtype, field.dtype)) {
    throw InputError("{}, but {} are needed; save it as {}{}", place,
                     IsFloat(field.dtype) ? "floats" : "integers", NameOf(field.dtype),
                     field.is_labels ? ", or choose another --loss" : "");
  }
  if (array.shape.empty() ||
      WithoutOnes({array.shape.begin() + 1, array.shape.end()}) != WithoutOnes(field.row_shape)) {
    throw InputError("{}, but each row must be {}; save it so, with the rows first", place,
                     ToString(field.row_shape));
  }
}

void RequireInRange(const std::string& path, const DataField& field, int64_t first_row,
                    std::span<const int64_t> values) {
  const auto bad = std::ranges::find_if(values, [&](int64_t value) {
    return (value < 0 || value >= *field.limit) && !(field.is_labels && value == kNoLabel);
  });
  if (bad == values.end()) return;
  throw InputError(
      "{}: row {} of '{}' holds {}, but the model takes 0 to {}{}; mend the data, or use a model "
      "that fits it",
      path, first_row + (bad - values.begin()) / NumElements(field.row_shape), field.name, *bad,
      *field.limit - 1, field.is_labels ? " (or -100, for no label)" : "");
}

}  // namespace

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
    RequireFit(array, field);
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
  if (field.limit && field.dtype == DType::kInt64) {
    RequireInRange(file.path(), field, first,
                   {reinterpret_cast<const int64_t*>(target), static_cast<size_t>(size)});
  }
}

}  // namespace partita
