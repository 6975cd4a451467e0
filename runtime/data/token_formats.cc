#include "runtime/data/token_formats.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string_view>
#include <utility>

#include "graph/error.h"

namespace partita {
namespace {

using namespace std::string_view_literals;

bool StartsWith(const InputFile& file, std::string_view magic) {
  std::string start(std::min<int64_t>(file.size(), magic.size()), '\0');
  file.ReadAt(0, start.data(), start.size());
  return start == magic;
}

template <typename T>
T NumberAt(const InputFile& file, int64_t offset) {
  T value{};
  file.ReadAt(offset, &value, sizeof(T));
  return value;
}

// `count` is a double, so that no claim overflows.
TokenLayout Checked(const InputFile& file, TokenLayout layout, double count) {
  const int64_t bytes = file.size() - layout.offset;
  if (count * SizeOf(layout.dtype) != bytes) {
    throw InputError(
        "{}: {} counts {:.0f} tokens of {}, but there are {} bytes of them; copy or write the "
        "data again",
        file.path(), layout.stated_by, count, NameOf(layout.dtype), std::max<int64_t>(bytes, 0));
  }
  return layout;
}

// In the header's Python dictionary, what stands between `open` and `close` after the key.
std::string_view ValueIn(std::string_view header, std::string_view key, char open, char close) {
  const size_t colon = header.find(':', header.find(key));
  const size_t begin = header.find(open, colon);
  if (begin == header.npos) return "?";
  return header.substr(begin + 1, header.find(close, begin + 1) - begin - 1);
}

TokenLayout NumPyLayout(const InputFile& file) {
  constexpr int64_t kMostHeaderBytes = 1 << 16;
  const bool is_version_1 = NumberAt<uint8_t>(file, 6) == 1;
  const int64_t start = is_version_1 ? 10 : 12;
  const int64_t length = is_version_1 ? NumberAt<uint16_t>(file, 8) : NumberAt<uint32_t>(file, 8);
  std::string header(std::min(length, kMostHeaderBytes), '\0');
  file.ReadAt(start, header.data(), header.size());

  const std::map<std::string_view, DType> types = {{"|u1", DType::kUInt8},  {"|i1", DType::kInt8},
                                                   {"<u2", DType::kUInt16}, {"<i2", DType::kInt16},
                                                   {"<u4", DType::kUInt32}, {"<i4", DType::kInt32},
                                                   {"<u8", DType::kUInt64}, {"<i8", DType::kInt64}};
  const std::string_view type = ValueIn(header, "'descr'", '\'', '\'');
  if (!types.contains(type)) {
    throw InputError(
        "{}: its NumPy type is '{:.20}', but tokens are little-endian integers; save other "
        "tensors with partita.write_tensors",
        file.path(), type);
  }
  const std::string shape(ValueIn(header, "'shape'", '(', ')'));
  int64_t count = 1;
  for (const auto text : absl::StrSplit(shape, ',', absl::SkipWhitespace())) {
    int64_t extent = 0;
    if (!absl::SimpleAtoi(text, &extent) || (extent != 1 && count != 1)) {
      throw InputError(
          "{}: its shape is ({:.80}), but a token file is one run of tokens; flatten it, or save "
          "its rows as 'input_ids' with partita.write_tensors",
          file.path(), shape);
    }
    count *= extent;
  }
  return Checked(file, {types.at(type), start + length, "its NumPy header"}, count);
}

// 256 int32: a magic number, its version, and the count of tokens.
std::optional<TokenLayout> LlmCLayout(const InputFile& file) {
  constexpr int64_t kHeaderBytes = 1024;
  constexpr int32_t kGpt2 = 20240520;
  constexpr int32_t kLlama3 = 20240801;
  constexpr int32_t kEvaluation = 20240522;
  const int32_t magic = file.size() < 3 * sizeof(int32_t) ? 0 : NumberAt<int32_t>(file, 0);
  if (magic != kGpt2 && magic != kLlama3 && magic != kEvaluation) return std::nullopt;
  const auto version = NumberAt<int32_t>(file, 4);
  if (magic == kEvaluation || version != (magic == kGpt2 ? 1 : 7)) {
    throw InputError(
        "{}: has llm.c's header {} in version {}; name a file of its training tokens, which has {} "
        "in version 1 or {} in version 7",
        file.path(), magic, version, kGpt2, kLlama3);
  }
  const DType dtype = magic == kGpt2 ? DType::kUInt16 : DType::kUInt32;
  return Checked(file, {dtype, kHeaderBytes, "its llm.c header"}, NumberAt<int32_t>(file, 8));
}

// After the magic: a version, a type's code, the counts of sequences and of document bounds, the
// sequences' lengths in tokens, and their offsets in bytes.
TokenLayout MegatronLayout(const InputFile& file, const InputFile& index) {
  constexpr int64_t kLengthsAt = 34;
  const std::map<uint8_t, DType> types = {{1, DType::kUInt8}, {2, DType::kInt8},
                                          {3, DType::kInt16}, {4, DType::kInt32},
                                          {5, DType::kInt64}, {8, DType::kUInt16}};
  if (!StartsWith(index, "MMIDIDX\0\0"sv) || NumberAt<uint64_t>(index, 9) != 1 ||
      !types.contains(NumberAt<uint8_t>(index, 17))) {
    throw InputError(
        "{}: is not Megatron's index of integers in version 1 (MMIDIDX); move it away to read {} "
        "as plain tokens",
        index.path(), file.path());
  }
  const DType dtype = types.at(NumberAt<uint8_t>(index, 17));
  const auto sequences = NumberAt<uint64_t>(index, 18);
  if (sequences > (index.size() - kLengthsAt) / (sizeof(int32_t) + sizeof(int64_t)))
    throw InputError("{}: is too short for its {} sequences; copy it again", index.path(),
                     sequences);
  double count = 0;
  if (sequences > 0) {
    const int64_t offsets_at = kLengthsAt + sequences * sizeof(int32_t);
    const double last = NumberAt<int64_t>(index, offsets_at + (sequences - 1) * sizeof(int64_t));
    count = last / SizeOf(dtype) + NumberAt<int32_t>(index, offsets_at - sizeof(int32_t));
  }
  return Checked(file, {dtype, 0, index.path()}, count);
}

}  // namespace

std::optional<TokenLayout> StatedLayout(const InputFile& file) {
  if (StartsWith(file, "\x93NUMPY")) return NumPyLayout(file);
  if (std::optional<TokenLayout> layout = LlmCLayout(file)) return layout;
  const std::filesystem::path index = std::filesystem::path(file.path()).replace_extension(".idx");
  std::error_code ignored;
  if (!std::filesystem::exists(std::filesystem::symlink_status(index, ignored)))
    return std::nullopt;
  return MegatronLayout(file, InputFile(index));
}

void RefuseContainers(const InputFile& file) {
  for (const auto& [magic, kind] :
       {std::pair{"PK\x03\x04"sv, "a zip file, as torch.save and numpy.savez write"},
        {"\x80\x04\x95"sv, "a pickle"},
        {"\x80\x05\x95"sv, "a pickle"},
        {"\x1f\x8b\x08\x00"sv, "a gzip file"},
        {"\x1f\x8b\x08\x08"sv, "a gzip file"},
        {"\x28\xb5\x2f\xfd"sv, "a Zstandard file"},
        {"LITPKDS"sv, "Lit-GPT's packed data"},
        {"version https://git-lfs"sv, "a Git LFS pointer"}}) {
    if (!StartsWith(file, magic)) continue;
    throw InputError(
        "{}: starts like {}; write the tokens alone, as NumPy's tofile does, or pass `token-type` "
        "if it does hold only tokens",
        file.path(), kind);
  }
}

}  // namespace partita
