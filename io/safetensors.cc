#include "io/safetensors.h"

#include <algorithm>
#include <array>
#include <functional>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "io/json.h"

namespace partita {
namespace {

using Json = nlohmann::json;

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr size_t kMaxRank = 32;
constexpr int64_t kMaxElements = int64_t{1} << 56;
constexpr const char* kMetadataKey = "__metadata__";

// In the order of DType.
constexpr std::array<std::string_view, 13> kTypeNames = {
    "F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "BOOL"};

int64_t BytesOf(DType dtype, const Shape& shape) { return NumElements(shape) * SizeOf(dtype); }

// What a file that does not begin as safetensors does is likely to be.
std::string_view Advice(std::string_view start) {
  if (start.starts_with("version ")) return "it is a Git LFS pointer, so run `git lfs pull`";
  if (start.starts_with("PK") || start.starts_with("\x93NUMPY")) {
    return "it is in PyTorch's or NumPy's own format, so save it with the safetensors package";
  }
  return "check the path, or copy the file again";
}

std::string ReadHeader(const InputFile& file) {
  if (file.size() < kLengthBytes) {
    throw InputError("{}: is not a safetensors file, as it has only {} bytes; {}", file.path(),
                     file.size(), Advice(""));
  }
  uint64_t length = 0;
  file.ReadAt(0, &length, kLengthBytes);
  if (length > kMaxHeaderBytes) {
    throw InputError(
        "{}: is not a safetensors file: it claims a header of {} bytes, and the limit is {}; {}",
        file.path(), length, kMaxHeaderBytes,
        Advice({reinterpret_cast<const char*>(&length), kLengthBytes}));
  }
  if (length > file.size() - kLengthBytes) {
    throw InputError("{}: is cut short within its header of {} bytes; copy it again", file.path(),
                     length);
  }
  std::string text(length, '\0');
  file.ReadAt(kLengthBytes, text.data(), length);
  return text;
}

const Json& FieldOf(const Json& entry, const char* key, const std::string& place) {
  if (!entry.contains(key)) throw InputError("{} has no \"{}\"; save the file again", place, key);
  return entry[key];
}

std::vector<int64_t> CountsOf(const Json& entry, const char* key, const std::string& place) {
  const Json& list = FieldOf(entry, key, place);
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= kMaxElements;
  };
  if (!list.is_array() || list.size() > kMaxRank || !std::ranges::all_of(list, is_count)) {
    throw InputError("{} has \"{}\": {}, not a list of at most {} sizes; save the file again",
                     place, key, Describe(list), kMaxRank);
  }
  return list.get<std::vector<int64_t>>();
}

DType TypeOf(const Json& entry, const std::string& place) {
  const Json& name = FieldOf(entry, "dtype", place);
  const auto found = std::ranges::find(kTypeNames, name.is_string() ? name.get<std::string>() : "");
  if (found == kTypeNames.end()) {
    throw InputError("{} has type {}, which partita does not read; convert it, to F32 say", place,
                     Describe(name));
  }
  return static_cast<DType>(found - kTypeNames.begin());
}

ByteFloat ByteFloatOf(const Json& entry, const std::string& place) {
  const Json& name = FieldOf(entry, "dtype", place);
  if (name == "F8_E4M3") return ByteFloat::kE4M3;
  return name == "F8_E8M0" ? ByteFloat::kE8M0 : ByteFloat::kNo;
}

StoredArray ParseEntry(const std::string& path, const std::string& name, const Json& entry,
                       int64_t data_offset, bool allows_byte_floats) {
  const std::string place = fmt::format("{}: tensor '{:.200}'", path, name);
  const ByteFloat byte_float = allows_byte_floats ? ByteFloatOf(entry, place) : ByteFloat::kNo;
  const DType dtype = byte_float == ByteFloat::kNo ? TypeOf(entry, place) : DType::kUInt8;
  const Shape shape = CountsOf(entry, "shape", place);
  double elements = 1;
  for (const int64_t extent : shape) elements *= std::max<int64_t>(extent, 1);
  if (elements > kMaxElements) {
    throw InputError("{} has shape {}, over the limit of 2^56 elements", place, ToString(shape));
  }
  const std::vector<int64_t> range = CountsOf(entry, "data_offsets", place);
  if (range.size() != 2 || range[1] - range[0] != BytesOf(dtype, shape)) {
    throw InputError("{} is {}, {} bytes, but its data_offsets are {}; save the file again", place,
                     ToString(TensorType{dtype, shape}), BytesOf(dtype, shape), ToString(range));
  }
  return {path, data_offset + range[0], dtype, shape, name, byte_float};
}

void RequireTiling(const StoredArrays& arrays, const InputFile& file, int64_t data_offset) {
  std::vector<const StoredArray*> in_order;
  for (const auto& [name, array] : arrays) in_order.push_back(&array);
  std::ranges::sort(in_order, {}, [](const StoredArray* array) {
    return std::pair(array->offset, NumElements(array->shape));
  });
  int64_t end = data_offset;
  for (const StoredArray* array : in_order) {
    if (array->offset != end) {
      throw InputError("{}: tensor '{}' {}; save the file again", file.path(), array->name,
                       array->offset < end ? "overlaps another" : "follows unused bytes");
    }
    RequireInFile(*array, file);
    end += BytesOf(array->dtype, array->shape);
  }
  if (end != file.size()) {
    throw InputError("{}: has {} bytes after its last tensor; save or copy it again", file.path(),
                     file.size() - end);
  }
}

}  // namespace

StoredArrays ReadSafetensors(const std::string& path, bool allows_byte_floats) {
  const InputFile file(path);
  const std::string text = ReadHeader(file);
  const Json header = ParseJsonObject(text, path + ": the safetensors header");
  const int64_t data_offset = kLengthBytes + std::ssize(text);
  StoredArrays arrays;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey)
      arrays[name] = ParseEntry(path, name, entry, data_offset, allows_byte_floats);
  }
  RequireTiling(arrays, file, data_offset);
  return arrays;
}

std::string ListNames(const StoredArrays& arrays) {
  constexpr size_t kShown = 8;
  std::string list;
  size_t shown = 0;
  for (const auto& [name, array] : arrays) {
    if (shown == kShown) return fmt::format("{} and {} more", list, arrays.size() - shown);
    list += fmt::format("{}'{:.200}'", shown++ == 0 ? "" : ", ", name);
  }
  return arrays.empty() ? "no tensors" : list;
}

SafetensorsWriter::SafetensorsWriter(const std::string& path, std::vector<Entry> entries,
                                     const std::map<std::string, std::string>& metadata)
    : file_(path) {
  // The format allows no padding between tensors, so only this order aligns them all.
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry& entry) { return SizeOf(entry.dtype); });
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.name == kMetadataKey || header.contains(entry.name)) {
      throw InputError("{}: the name '{}' is taken; rename that tensor", path, entry.name);
    }
    const int64_t begin = std::exchange(end, end + BytesOf(entry.dtype, entry.shape));
    header[entry.name] = {{"dtype", kTypeNames[static_cast<int>(entry.dtype)]},
                          {"shape", entry.shape},
                          {"data_offsets", {begin, end}}};
    unwritten_[entry.name] = {entry.dtype, begin, end};
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  const uint64_t length = text.size();
  file_.Write(&length, kLengthBytes);
  file_.Write(text);
  data_offset_ = kLengthBytes + length;
}

void SafetensorsWriter::Append(const std::string& name, const Array& values) {
  Unwritten& rest = unwritten_.at(name);
  const Array converted = values.CastTo(rest.dtype);
  PARTITA_CHECK(converted.bytes() <= rest.end - rest.begin);
  file_.Seek(data_offset_ + rest.begin);
  file_.Write(converted.data(), converted.bytes());
  rest.begin += converted.bytes();
}

void SafetensorsWriter::Commit() {
  for (const auto& [name, rest] : unwritten_) PARTITA_CHECK(rest.begin == rest.end);
  file_.Commit();
}

void WriteSafetensors(const std::string& path, const std::map<std::string, Array>& arrays) {
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto& [name, array] : arrays) entries.push_back({name, array.dtype(), array.shape()});
  SafetensorsWriter writer(path, std::move(entries));
  for (const auto& [name, array] : arrays) writer.Append(name, array);
  writer.Commit();
}

}  // namespace partita
