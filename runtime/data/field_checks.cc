#include "runtime/data/field_checks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

namespace partita {
namespace {

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// Wider integers do not serve as floats, since class labels would pass for a regression's targets.
bool Serves(DType stored, DType wanted) {
  if (!IsFloat(wanted)) return !IsFloat(stored);
  return IsFloat(stored) || stored == DType::kUInt8 || stored == DType::kBool;
}

}  // namespace

void RequireFit(const std::string& source, const TensorType& array, const DataField& field) {
  const std::string place =
      fmt::format("{}: tensor '{}' is {}", source, field.name, ToString(array));
  if (!Serves(array.dtype, field.dtype)) {
    throw InputError("{}, but {} are needed; save it as {}{}", place,
                     IsFloat(field.dtype) ? "floats" : "integers", NameOf(field.dtype),
                     field.is_labels ? ", or choose another `loss`" : "");
  }
  if (array.shape.empty() ||
      WithoutOnes({array.shape.begin() + 1, array.shape.end()}) != WithoutOnes(field.row_shape)) {
    throw InputError("{}, but each row must be {}; save it so, with the rows first{}", place,
                     ToString(field.row_shape),
                     field.is_labels && !IsFloat(field.dtype) && !field.row_shape.empty()
                         ? ", or name the output's axis of classes with `class-axis`"
                         : "");
  }
}

void RequireInRange(const std::string& source, const DataField& field, int64_t first_row,
                    int64_t rows, const std::byte* elements) {
  if (!field.limit || field.dtype != DType::kInt64) return;
  const std::span values(reinterpret_cast<const int64_t*>(elements),
                         rows * NumElements(field.row_shape));
  const std::vector<int64_t> ignored = field.IgnoredValues();
  const auto bad = std::ranges::find_if(values, [&](int64_t value) {
    return (value < 0 || value >= *field.limit) && std::ranges::count(ignored, value) == 0;
  });
  if (bad == values.end()) return;
  throw InputError(
      "{}: row {} of '{}' holds {}, but the model takes 0 to {}{}; mend the data, or use a model "
      "that fits it",
      source, first_row + (bad - values.begin()) / NumElements(field.row_shape), field.name, *bad,
      *field.limit - 1,
      ignored.empty() ? "" : fmt::format(" (or {}, for no label)", fmt::join(ignored, " or ")));
}

}  // namespace partita
