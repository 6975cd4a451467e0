#include "frontend/hf/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "graph/error.h"

namespace partita::hf {
namespace {

// Llama 3.1 slows down the waves that are long beside its first context, keeps the short ones,
// and blends between the two.
void ScaleAsLlama3(const Config& config, const Config& rope, int64_t positions,
                   std::vector<float>& frequencies) {
  const char* context_key = "original_max_position_embeddings";
  const double context = (config.Has(context_key) ? config : rope).Positive(context_key, positions);
  const double factor = rope.Positive("factor", std::nullopt);
  const double low = rope.Positive("low_freq_factor", std::nullopt);
  const double high = rope.Positive("high_freq_factor", std::nullopt);
  if (high <= low) rope.Refuse("high_freq_factor", "it must be above low_freq_factor");
  for (float& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

}  // namespace

std::vector<float> RotaryFrequencies(const Config& config, int64_t width, int64_t positions) {
  const Config scaling = config.Section("rope_scaling");
  const Config rope = config.Has("rope_scaling") ? scaling : config.Section("rope_parameters");
  for (const Config& place : {config, rope}) {
    if (place.Positive("partial_rotary_factor", 1) != 1) {
      place.RefuseAsLacking("partial_rotary_factor");
    }
    if (place.Flag("rope_interleaved", false)) place.RefuseAsLacking("rope_interleaved");
  }
  // Frequencies and angles round to float32, as in transformers: at far positions that shows.
  const float base = rope.Positive(
      "rope_theta", rope.Has("rope_theta") ? 1 : config.Positive("rope_theta", 10'000));
  std::vector<float> frequencies(width / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = 1 / std::pow(base, 2.0F * pair / width);
  }
  const char* type_key = rope.Has("type") && !rope.Has("rope_type") ? "type" : "rope_type";
  const std::string type = rope.Text(type_key, "default");
  if (type == "linear") {
    const float factor = rope.Positive("factor", std::nullopt);
    for (float& frequency : frequencies) frequency /= factor;
  } else if (type == "llama3") {
    ScaleAsLlama3(config, rope, positions, frequencies);
  } else if (type != "default") {
    rope.Refuse(type_key, "partita builds default, linear and llama3; export others to ONNX");
  }
  if (!std::ranges::all_of(frequencies, [](float frequency) { return std::isfinite(frequency); })) {
    throw InputError("{}: the rotary frequencies overflow; raise \"rope_theta\" or \"factor\"",
                     config.path());
  }
  return frequencies;
}

RotaryTables MakeRotaryTables(const std::vector<float>& frequencies, int64_t sequence) {
  const int64_t pairs = std::ssize(frequencies);
  const Shape shape = {1, sequence, 1, 2 * pairs};
  RotaryTables tables{Array(DType::kFloat32, shape), Array(DType::kFloat32, shape)};
  const std::span<float> cosine = tables.cosine.values<float>();
  const std::span<float> sine = tables.sine.values<float>();
  for (int64_t position = 0; position < sequence; ++position) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = position * frequencies[pair];
      const int64_t first = position * 2 * pairs + pair;
      cosine[first] = cosine[first + pairs] = std::cos(angle);
      sine[first] = sine[first + pairs] = std::sin(angle);
    }
  }
  return tables;
}

}  // namespace partita::hf
