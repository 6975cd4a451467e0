#include "frontend/hf/token_shape.h"

#include "frontend/input_shapes.h"

namespace partita::hf {
namespace {

constexpr const char* kSequence = "sequence";
constexpr int64_t kMaxTokens = int64_t{1} << 32;
// Up to here a float32 tells all positions apart.
constexpr int64_t kMaxSequence = 1 << 24;

}  // namespace

std::optional<int64_t> SequenceOf(const ModelOptions& options) {
  if (options.dims.contains(kSequence)) return options.dims.at(kSequence);
  if (options.sequence) return options.sequence;
  const auto data = options.data_shapes.find(kTokensInput);
  if (data == options.data_shapes.end() || data->second.size() != 2) return std::nullopt;
  return data->second[1];
}

Shape TokenShape(const std::string& path, ModelOptions options, int64_t assumed,
                 std::vector<std::string>& warnings) {
  if (options.assume_open_dims && !SequenceOf(options)) {
    options.sequence = assumed;
    warnings.push_back(
        fmt::format("{}: the sequence length is taken as {}; `seq=N` sets it", path, assumed));
  }
  const DeclaredInput input{kTokensInput, {{.symbol = "batch"}, {.symbol = kSequence}}};
  Shape shape = ResolveInputShapes(path, {input}, options, warnings)[0];
  if (NumElements(shape) > kMaxTokens) {
    throw InputError("{}: a batch of {} is over the limit of {} tokens; lower `batch` or `seq`",
                     path, ToString(shape), kMaxTokens);
  }
  if (shape[1] > kMaxSequence) {
    throw InputError("{}: a sequence of {} is over the limit of {}; lower `seq`", path, shape[1],
                     kMaxSequence);
  }
  return shape;
}

}  // namespace partita::hf
