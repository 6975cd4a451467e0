#include "runtime/data/dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "graph/arithmetic.h"
#include "runtime/data/data_file.h"
#include "runtime/data/field_checks.h"
#include "runtime/data/synthetic.h"

namespace partita {
namespace {

// How many tokens of all files together are looked at when they are opened.
constexpr int64_t kSampledTokens = 1 << 22;

std::string Mention(const std::vector<std::string>& paths) {
  return paths.size() == 1 ? paths[0] : fmt::format("{} and {} more", paths[0], paths.size() - 1);
}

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
    std::optional<ColumnReader> reader;
    for (size_t first = 0, count = 0; first < rows.size(); first += count) {
      const size_t f = std::ranges::upper_bound(ends_, rows[first]) - ends_.begin();
      const DataFile& file = files_[f];
      count = 1;
      while (first + count < rows.size() && rows[first + count] == rows[first] + count &&
             rows[first + count] < ends_[f]) {
        ++count;
      }
      if (!reader || reader->source() != file.path) reader.emplace(file.path);
      const int64_t row = rows[first] - (ends_[f] - file.rows);
      std::byte* const elements = target.data() + first * row_bytes;
      file.Read(*reader, index, field, row, count, elements);
      RequireInRange(file.path, field, row, count, elements);
    }
  }

  // Reads only as far as the first label that counts.
  bool HasLabel(size_t index, const DataField& field) const {
    constexpr int64_t kLabelsAtOnce = 1 << 14;
    const std::vector<int64_t> ignored = field.IgnoredValues();
    const auto counts = [&](int64_t label) { return std::ranges::count(ignored, label) == 0; };
    const int64_t size = NumElements(field.row_shape);
    const int64_t run = CeilDiv(kLabelsAtOnce, size);
    for (const DataFile& file : files_) {
      if (IsTokenFile(file.path)) return true;
      ColumnReader reader(file.path);
      for (int64_t first = 0; first < file.rows; first += run) {
        const Array labels(DType::kInt64, {std::min(run, file.rows - first), size});
        file.Read(reader, index, field, first, labels.shape()[0], labels.data());
        if (std::ranges::any_of(labels.values<int64_t>(), counts)) return true;
      }
    }
    return false;
  }

  // One line for all the files that have the same to say.
  std::vector<std::string> Notices() const {
    std::map<std::string, std::vector<std::string>> paths;
    for (const DataFile& file : files_) {
      if (file.sequences && !file.sequences->notice().empty())
        paths[file.sequences->notice()].push_back(file.path);
    }
    std::vector<std::string> notices;
    for (const auto& [notice, all] : paths) notices.push_back(Mention(all) + ": " + notice);
    return notices;
  }

 private:
  std::vector<DataFile> files_;
  std::vector<int64_t> ends_;
};

// One kind of label is enough, where a model's own loss has several.
void RequireLabels(const Concatenation& data, const std::vector<DataField>& fields,
                   const std::vector<std::string>& files) {
  const DataField* unlabelled = nullptr;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (!fields[i].is_labels) continue;
    if (fields[i].dtype != DType::kInt64 || data.HasLabel(i, fields[i])) return;
    unlabelled = &fields[i];
  }
  if (unlabelled == nullptr) return;
  throw InputError(
      "{}: every target in '{}' is {}, which the loss ignores, so there is no label to learn from "
      "or "
      "to evaluate on; check how the labels were masked, and that the rows were not cut before "
      "them",
      Mention(files), unlabelled->name, fmt::join(unlabelled->IgnoredValues(), " or "));
}

}  // namespace

std::map<std::string, Shape> PeekDataShapes(const std::vector<std::string>& files) {
  std::map<std::string, Shape> shapes;
  const auto file = std::ranges::find_if_not(files, IsTokenFile);
  if (file == files.end()) return shapes;
  for (const auto& [name, column] : ReadColumns(*file)) shapes[name] = column.shape;
  return shapes;
}

bool MarksDocuments(const std::vector<std::string>& files) {
  return std::ranges::any_of(files, [](const std::string& path) {
    if (IsTokenFile(path)) return false;
    return MayHoldDocuments(path, ReadColumns(path));
  });
}

Dataset::Dataset(const std::vector<std::string>& files, std::vector<DataField> fields,
                 const DataOptions& options, const ModelTraits& model)
    : fields_(std::move(fields)) {
  PARTITA_CHECK(!fields_.empty());
  if (files.empty()) throw InputError("there is no data; name its files with `data`");
  const auto all = std::make_shared<Concatenation>();
  const int64_t sample = CeilDiv(kSampledTokens, int64_t{std::ssize(files)});
  for (const std::string& path : files) {
    all->Append(IsTokenFile(path)
                    ? OpenTokenFile(path, fields_, options, model)
                    : OpenTensors(path, ReadColumns(path), fields_, options, model, sample));
  }
  rows_ = all->rows();
  if (rows_ == 0) throw InputError("{}: there are no rows; add data", fmt::join(files, ", "));
  RequireLabels(*all, fields_, files);
  notices_ = all->Notices();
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

Dataset Dataset::InMemory(const std::map<std::string, Array>& arrays, std::vector<DataField> fields,
                          const ModelTraits& model) {
  Columns columns;
  for (const auto& [name, array] : arrays)
    columns[name] = {.dtype = array.dtype(), .shape = array.shape(), .in_memory = array};
  const auto all = std::make_shared<Concatenation>();
  all->Append(OpenTensors(kInMemory, columns, fields, {}, model, kSampledTokens));
  Dataset dataset;
  dataset.fields_ = fields;
  dataset.rows_ = all->rows();
  dataset.notices_ = all->Notices();
  dataset.source_ = [all, fields = std::move(fields)](size_t index, auto rows,
                                                      const Array& target) {
    all->Read(index, fields[index], rows, target);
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

std::optional<int64_t> Dataset::RealTokens(std::span<const int64_t> rows) const {
  const auto marks =
      std::ranges::find(fields_, DataField::Derived::kDocumentStart, &DataField::derived);
  const auto targets = std::ranges::find(fields_, true, &DataField::is_labels);
  if (marks == fields_.end() || targets == fields_.end() || targets->row_shape != marks->row_shape)
    return std::nullopt;
  const std::vector<int64_t> starts = Read(marks->name, rows).ToInts();
  const std::vector<int64_t> labels = Read(targets->name, rows).ToInts();
  const std::vector<int64_t> ignored = targets->IgnoredValues();
  const int64_t length = marks->row_shape[0];
  int64_t tokens = 0;
  for (int64_t end = std::ssize(starts); end > 0;) {
    const int64_t begin = (end - 1) / length * length + starts[end - 1];
    const auto counts = [&](int64_t label) { return std::ranges::count(ignored, label) == 0; };
    if (std::any_of(labels.begin() + begin, labels.begin() + end, counts)) tokens += end - begin;
    end = begin;
  }
  return tokens;
}

}  // namespace partita
