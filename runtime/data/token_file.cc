#include <algorithm>
#include <array>
#include <string_view>

#include "runtime/data/data_file.h"

namespace partita {
namespace {

constexpr int64_t kUInt16Values = 1 << 16;
constexpr std::string_view kMask = "attention_mask";

// The one input that takes the tokens. Every other field must be the labels or the mask.
const DataField& TokenField(const std::string& path, const std::vector<DataField>& fields) {
  const auto takes_tokens = [](const DataField& field) {
    return !field.is_labels && field.name != kMask;
  };
  const auto tokens = std::ranges::find_if(fields, takes_tokens);
  for (const DataField& field : fields) {
    const bool fits = tokens != fields.end() && (&field == &*tokens || !takes_tokens(field)) &&
                      (field.dtype == DType::kInt64 || field.name == kMask) &&
                      field.row_shape.size() == 1 && field.row_shape == tokens->row_shape;
    if (!fits) {
      throw InputError(
          "{}: a token file gives one input of ids and a label for each, but the job also needs "
          "'{}' with rows of {}; use a safetensors file",
          path, field.name, ToString(TensorType{field.dtype, field.row_shape}));
    }
  }
  return *tokens;
}

// Small uint32 tokens, read as uint16, would be valid ids with a zero after each.
bool LooksLikeUInt32(const InputFile& file) {
  std::array<uint32_t, 256> start{};
  if (file.size() < sizeof(start) || file.size() % sizeof(uint32_t) != 0) return false;
  file.ReadAt(0, start.data(), sizeof(start));
  const uint32_t largest = std::ranges::max(start);
  return largest > 0 && largest < kUInt16Values;
}

DType TokenType(const InputFile& file, const DataField& tokens, const DataOptions& options) {
  if (!options.token_type && tokens.limit.value_or(0) > kUInt16Values) {
    throw InputError(
        "{}: a vocabulary of {} does not fit in uint16; say what the file holds, with --token-type "
        "uint32 or uint16",
        file.path(), *tokens.limit);
  }
  if (!options.token_type && LooksLikeUInt32(file)) {
    throw InputError(
        "{}: every second uint16 at its start is 0; say what the file holds, with --token-type "
        "uint32 or uint16",
        file.path());
  }
  const DType type = options.token_type.value_or(DType::kUInt16);
  if (file.size() % SizeOf(type) != 0) {
    throw InputError(
        "{}: its {} bytes are no whole number of {} tokens; check --token-type, or "
        "copy it again",
        file.path(), file.size(), NameOf(type));
  }
  return type;
}

int64_t TextStart(const InputFile& file) {
  std::string start(std::min<int64_t>(file.size(), kByteOrderMark.size()), '\0');
  file.ReadAt(0, start.data(), start.size());
  return start == kByteOrderMark ? start.size() : 0;
}

}  // namespace

bool IsTokenFile(const std::string& path) {
  return HasExtension(path, ".bin") || HasExtension(path, ".txt");
}

DataFile OpenTokenFile(const std::string& path, const std::vector<DataField>& fields,
                       const DataOptions& options) {
  const InputFile input(path);
  const DataField& tokens = TokenField(path, fields);
  const bool is_text = HasExtension(path, ".txt");
  const DType type = is_text ? DType::kUInt8 : TokenType(input, tokens, options);
  const int64_t start = is_text ? TextStart(input) : 0;
  const int64_t count = (input.size() - start) / SizeOf(type);
  const int64_t window = tokens.row_shape[0];
  if (count <= window) {
    throw InputError(
        "{}: has {} tokens, and one row with its labels takes {}; lower --seq, or "
        "join short files",
        path, count, window + 1);
  }
  DataFile file{path, (count - 1) / window};
  for (const DataField& field : fields) {
    file.columns.push_back(
        {start + (field.is_labels ? SizeOf(type) : 0), type, field.name == kMask});
  }
  return file;
}

}  // namespace partita
