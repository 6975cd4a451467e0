#include "runtime/data/dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "io/safetensors.h"
#include "runtime/data/data_file.h"
#include "runtime/data/field_checks.h"
#include "runtime/data/synthetic.h"

namespace partita {
namespace {

// The rows of several files, numbered straight through.
class Concatenation {
 public:
  void Append(DataFile file) {
    ends_.push_back(rows() + file.rows);
    files_.push_back(std::move(file));
  }

  int64_t rows() const { return ends_.empty() ? 0 : ends_.back(); }

  void Read(size_t index, const DataField& field, std::span<const int64_t> rows,
            const Array& target) const {
    const int64_t row_bytes = NumElements(field.row_shape) * SizeOf(field.dtype);
    // Files are opened for each read, as there may be more of them than descriptors. They are not
    // mapped, since a mapping of a file that is then cut short ends the process by SIGBUS.
    std::optional<InputFile> open_file;
    for (size_t first = 0, count = 0; first < rows.size(); first += count) {
      const size_t f = std::ranges::upper_bound(ends_, rows[first]) - ends_.begin();
      const DataFile& file = files_[f];
      count = 1;
      while (first + count < rows.size() && rows[first + count] == rows[first] + count &&
             rows[first + count] < ends_[f]) {
        ++count;
      }
      if (!open_file || open_file->path() != file.path) open_file.emplace(file.path);
      ReadRows(*open_file, file.columns[index], field, rows[first] - (ends_[f] - file.rows), count,
               target.data() + first * row_bytes);
    }
  }

 private:
  std::vector<DataFile> files_;
  std::vector<int64_t> ends_;
};

}  // namespace

std::map<std::string, Shape> PeekDataShapes(const std::vector<std::string>& files) {
  std::map<std::string, Shape> shapes;
  const auto file = std::ranges::find_if_not(files, IsTokenFile);
  if (file == files.end()) return shapes;
  for (const auto& [name, array] : ReadSafetensors(*file)) shapes[name] = array.shape;
  return shapes;
}

Dataset::Dataset(const std::vector<std::string>& files, std::vector<DataField> fields,
                 const DataOptions& options)
    : fields_(std::move(fields)) {
  PARTITA_CHECK(!fields_.empty());
  if (files.empty()) throw InputError("there is no data; name its files with --data");
  const auto all = std::make_shared<Concatenation>();
  for (const std::string& path : files) {
    all->Append(IsTokenFile(path) ? OpenTokenFile(path, fields_, options)
                                  : OpenTensorFile(path, fields_));
  }
  rows_ = all->rows();
  if (rows_ == 0) throw InputError("{}: there are no rows; add data", fmt::join(files, ", "));
  source_ = [all, fields = fields_](size_t index, auto rows, const Array& target) {
    all->Read(index, fields[index], rows, target);
  };
}

Dataset Dataset::Synthetic(std::vector<DataField> fields, int64_t rows, uint64_t seed) {
  Dataset dataset;
  dataset.fields_ = fields;
  dataset.rows_ = rows;
  dataset.source_ = [fields = std::move(fields), seed](size_t index, auto rows,
                                                       const Array& target) {
    DrawRows(fields[index], seed, index, rows, target);
  };
  return dataset;
}

Dataset Dataset::InMemory(const std::map<std::string, Array>& arrays,
                          std::vector<DataField> fields) {
  constexpr const char* kSource = "the data in memory";
  std::vector<Array> columns;
  for (const DataField& field : fields) {
    if (!arrays.contains(field.name))
      throw InputError("{}: has no array '{}'; give one under that name", kSource, field.name);
    const Array& column = columns.emplace_back(arrays.at(field.name));
    RequireFit(kSource, {column.dtype(), column.shape()}, field);
    if (column.shape()[0] != columns[0].shape()[0]) {
      throw InputError("{}: '{}' has {} rows and '{}' has {}; give as many of each", kSource,
                       fields[0].name, columns[0].shape()[0], field.name, column.shape()[0]);
    }
  }
  Dataset dataset;
  dataset.fields_ = fields;
  dataset.rows_ = columns.at(0).shape()[0];
  dataset.source_ = [fields = std::move(fields), columns](size_t index, auto rows,
                                                          const Array& target) {
    const Array& column = columns[index];
    const int64_t size = NumElements(fields[index].row_shape);
    std::byte* next = target.data();
    for (const int64_t row : rows) {
      ConvertElements(column.data() + row * size * SizeOf(column.dtype()), column.dtype(), next,
                      target.dtype(), size);
      RequireInRange(kSource, fields[index], row, 1, next);
      next += size * SizeOf(target.dtype());
    }
  };
  return dataset;
}

Array Dataset::Read(std::string_view field, std::span<const int64_t> rows) const {
  const auto found = std::ranges::find(fields_, field, &DataField::name);
  PARTITA_CHECK(found != fields_.end());
  for (const int64_t row : rows) PARTITA_CHECK(row >= 0 && row < rows_);
  Shape shape = found->row_shape;
  shape.insert(shape.begin(), std::ssize(rows));
  Array target(found->dtype, std::move(shape));
  source_(found - fields_.begin(), rows, target);
  return target;
}

}  // namespace partita
