#include <algorithm>
#include <span>
#include <utility>

#include "runtime/data/data_file.h"
#include "runtime/data/token_formats.h"

namespace partita {
namespace {

constexpr int64_t kUInt16Values = 1 << 16;

// The one input that takes the tokens. Every other field must be the labels or the mask, or
// derived.
const DataField& TokenField(const std::string& path, const std::vector<DataField>& fields) {
  const auto takes_tokens = [](const DataField& field) {
    return !field.is_labels && field.name != kMaskTensor &&
           field.derived == DataField::Derived::kNo;
  };
  const auto tokens = std::ranges::find_if(fields, takes_tokens);
  for (const DataField& field : fields) {
    const bool fits = tokens != fields.end() && (&field == &*tokens || !takes_tokens(field)) &&
                      (field.dtype == DType::kInt64 || field.name == kMaskTensor ||
                       field.derived == DataField::Derived::kIsReal) &&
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

// Wider tokens, read as `type`, would be valid ids with a zero after each; or with a small number,
// where the vocabulary does not fit in `type`.
bool LooksWider(const InputFile& file, DType type, int64_t vocabulary) {
  constexpr int64_t kPairsAtOnce = 1024;
  constexpr int kLeastEvidence = 4;
  const int64_t width = SizeOf(type);
  if (width == sizeof(int64_t) || file.size() % (2 * width) != 0) return false;
  const int64_t most_in_upper_half = std::max<int64_t>(vocabulary - 1, 0) >> (8 * width);
  const int64_t pairs = file.size() / (2 * width);
  ColumnReader reader(file.path());
  int evidence = 0;
  for (const int64_t start : {int64_t{0}, pairs / 2}) {
    const Array sample =
        reader.ReadInts({0, type, {pairs, 2}}, start, std::min(kPairsAtOnce, (pairs + 1) / 2));
    const std::span halves = sample.values<int64_t>();
    for (size_t i = 0; i < halves.size(); i += 2) {
      if (halves[i + 1] < 0 || halves[i + 1] > most_in_upper_half) return false;
      evidence += halves[i] < 0 || halves[i] > most_in_upper_half;
    }
  }
  return evidence >= kLeastEvidence;
}

// Of a file that holds tokens and nothing else.
DType PlainType(const InputFile& file, const DataField& tokens, const DataOptions& options) {
  const int64_t vocabulary = tokens.limit.value_or(0);
  if (!options.token_type) {
    RefuseContainers(file);
    if (HasExtension(file.path(), ".npy")) {
      throw InputError(
          "{}: has no NumPy header; if it holds only tokens, say of which type, with `token-type`",
          file.path());
    }
    if (vocabulary > kUInt16Values) {
      throw InputError(
          "{}: a vocabulary of {} does not fit in uint16; say what the file holds, with "
          "`token-type=uint32` or uint16",
          file.path(), vocabulary);
    }
  }
  const DType type = options.token_type.value_or(DType::kUInt16);
  if (file.size() % SizeOf(type) != 0) {
    throw InputError(
        "{}: its {} bytes are no whole number of {} tokens; check `token-type`, or "
        "copy it again",
        file.path(), file.size(), NameOf(type));
  }
  DType likely = type;
  for (const auto& [narrow, wide] : {std::pair{DType::kUInt8, DType::kUInt16},
                                     {DType::kUInt16, DType::kUInt32},
                                     {DType::kUInt32, DType::kInt64}}) {
    if (SizeOf(likely) == SizeOf(narrow) && LooksWider(file, narrow, vocabulary)) likely = wide;
  }
  if (likely != type) {
    throw InputError(
        "{}: every second {} is 0 or nearly, so its tokens have {} bits; pass `token-type={}`",
        file.path(), NameOf(type), 8 * SizeOf(likely), NameOf(likely));
  }
  return type;
}

TokenLayout BinaryLayout(const InputFile& file, const DataField& tokens,
                         const DataOptions& options) {
  const std::optional<TokenLayout> stated = StatedLayout(file);
  if (!stated) return {PlainType(file, tokens, options)};
  // No id is negative, so the sign makes no difference.
  if (options.token_type && SizeOf(*options.token_type) != SizeOf(stated->dtype)) {
    throw InputError("{}: {} says that its tokens are {}, not {}; leave out `token-type`",
                     file.path(), stated->stated_by, NameOf(stated->dtype),
                     NameOf(*options.token_type));
  }
  return *stated;
}

TokenLayout TextLayout(const InputFile& file, const DataOptions& options,
                       const ModelTraits& model) {
  if (!model.tokenizer.empty() && options.token_type != DType::kUInt8) {
    throw InputError(
        "{}: text is read as bytes, but the model has a tokenizer, {}; {}. If the model does take "
        "bytes, pass `token-type=uint8`",
        file.path(), model.tokenizer, kHowToTokenize);
  }
  std::string start(std::min<int64_t>(file.size(), kByteOrderMark.size()), '\0');
  file.ReadAt(0, start.data(), start.size());
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF"))
    throw InputError("{}: is UTF-16 or UTF-32; save it as UTF-8", file.path());
  return {DType::kUInt8, start == kByteOrderMark ? std::ssize(start) : 0};
}

}  // namespace

bool IsTokenFile(const std::string& path) {
  return HasExtension(path, ".bin") || HasExtension(path, ".npy") || HasExtension(path, ".txt");
}

DataFile OpenTokenFile(const std::string& path, const std::vector<DataField>& fields,
                       const DataOptions& options, const ModelTraits& model) {
  const InputFile input(path);
  const DataField& tokens = TokenField(path, fields);
  const TokenLayout layout = HasExtension(path, ".txt") ? TextLayout(input, options, model)
                                                        : BinaryLayout(input, tokens, options);
  const int64_t count = (input.size() - layout.offset) / SizeOf(layout.dtype);
  const int64_t window = tokens.row_shape[0];
  if (count <= window) {
    throw InputError(
        "{}: has {} tokens, and one row with its labels takes {}; lower `seq`, or "
        "join short files",
        path, count, window + 1);
  }
  if (model.moves_labels && !options.labels) {
    throw InputError(
        "{}: the model's own loss moves its labels, and may or may not shift them. Pass "
        "`labels=keep` if it does, or `labels=shift` to give it each next token",
        path);
  }
  const bool needs_next_tokens =
      model.moves_labels ? options.labels == DataOptions::Labels::kShift : !model.shifts_labels;
  DataFile file{.path = path, .rows = (count - 1) / window, .documents = {.length = window}};
  for (const DataField& field : fields) {
    const bool is_later = field.is_labels && needs_next_tokens;
    file.columns.push_back({layout.offset + (is_later ? SizeOf(layout.dtype) : 0),
                            layout.dtype,
                            {file.rows, window},
                            field.name == kMaskTensor});
  }
  return file;
}

}  // namespace partita
