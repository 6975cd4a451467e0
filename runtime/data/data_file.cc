#include "runtime/data/data_file.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "io/safetensors.h"
#include "runtime/data/field_checks.h"

namespace partita {
namespace {

// For a file that is not safetensors.
void RefuseOtherKinds(const std::string& path) {
  const auto ends_in = [&](std::string_view extension) { return HasExtension(path, extension); };
  const InputFile file(path);
  std::string start(std::min<int64_t>(file.size(), 64), '\0');
  file.ReadAt(0, start.data(), start.size());
  if (start.starts_with(kByteOrderMark)) start.erase(0, kByteOrderMark.size());
  // The length that opens a safetensors file has zero bytes.
  const bool is_json =
      start.find('\0') == start.npos && (start.starts_with('{') || start.starts_with('['));
  if (is_json || std::ranges::any_of(std::array{".arrow", ".csv", ".gz", ".json", ".jsonl", ".md",
                                                ".ndjson", ".parquet", ".tsv", ".zst"},
                                     ends_in)) {
    throw InputError(
        "{}: is not safetensors or tokens. If it holds chats or other text, {}; write rows of "
        "numbers with partita.write_dataset",
        path, kHowToTokenize);
  }
  if (ends_in(".idx"))
    throw InputError("{}: is an index of tokens; name the .bin file beside it", path);
  if (std::ranges::any_of(std::array{".h5", ".npz", ".pkl", ".pt", ".pth"}, ends_in)) {
    throw InputError(
        "{}: is not safetensors or tokens; load it in Python, and save its tensors with "
        "partita.write_tensors",
        path);
  }
}

std::string NamesOf(const Columns& tensors) {
  StoredArrays names;
  for (const auto& [name, column] : tensors) names[name] = {};
  return ListNames(names);
}

}  // namespace

void DataFile::Read(ColumnReader& reader, size_t index, const DataField& field, int64_t first,
                    int64_t count, std::byte* target) const {
  if (field.derived == DataField::Derived::kIsReal) {
    DocumentPlaces places = documents.Read(reader, first, count);
    if (sequences) sequences->FindUnmarkedPadding(reader, first, places);
    std::ranges::transform(places.is_padding, target,
                           [](bool is_padding) { return std::byte{!is_padding}; });
    return;
  }
  if (field.derived != DataField::Derived::kNo) {
    const DocumentPlaces places = documents.Read(reader, first, count);
    std::ranges::copy(
        field.derived == DataField::Derived::kPosition ? places.positions : places.starts,
        reinterpret_cast<int64_t*>(target));
    return;
  }
  if (sequences && sequences->field() == index)
    return sequences->Read(reader, first, count, target);
  reader.Read(columns[index], first, count, field.dtype, target);
}

Columns ReadColumns(const std::string& path) {
  try {
    Columns columns;
    for (const auto& [name, array] : ReadSafetensors(path))
      columns[name] = {array.offset, array.dtype, array.shape};
    return columns;
  } catch (const InputError&) {
    RefuseOtherKinds(path);
    throw;
  }
}

DataFile OpenTensors(const std::string& source, const Columns& tensors,
                     const std::vector<DataField>& fields, const DataOptions& options,
                     const ModelTraits& model, int64_t sample) {
  DataFile file{source};
  const DataField* derived = nullptr;
  for (const DataField& field : fields) {
    if (field.derived != DataField::Derived::kNo) {
      derived = &field;
      file.columns.emplace_back();
      continue;
    }
    auto found = tensors.find(field.name);
    if (found == tensors.end())
      found = Sequences::IdsAsLabels(field, tensors, fields, options, model);
    if (found == tensors.end()) {
      throw InputError("{}: has no {} '{}', only {}; give one under that name", source,
                       source == kInMemory ? "array" : "tensor", field.name, NamesOf(tensors));
    }
    const Column& column = found->second;
    RequireFit(source, {column.dtype, column.shape}, field);
    if (!file.columns.empty() && column.shape[0] != file.rows) {
      throw InputError("{}: tensor '{}' has {} rows and '{}' has {}; give as many of each", source,
                       fields[0].name, file.rows, field.name, column.shape[0]);
    }
    file.rows = column.shape[0];
    file.columns.push_back(column);
  }
  std::optional<Documents> documents;
  if (derived != nullptr) {
    documents = file.documents = FindDocuments(source, tensors, file.rows, derived->row_shape[0]);
  }
  file.sequences = Sequences::Of(source, tensors, fields, documents, options, model, sample);
  return file;
}

}  // namespace partita
