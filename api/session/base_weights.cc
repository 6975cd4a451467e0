#include "api/session/base_weights.h"

#include <absl/crc/crc32c.h>

#include "frontend/lora/adapters.h"
#include "frontend/weights.h"

namespace partita {

WeightReader BaseWeightsOf(const Model& model, const std::string& source, uint64_t seed) {
  if (source == kRandomSource) return RandomWeights(model, seed);
  if (!source.empty()) return SafetensorsWeights(source, BaseOf(model));
  if (!model.weights) throw InputError("{}: has no weights", model.path);
  return model.weights;
}

uint32_t ExtendChecksum(uint32_t checksum, const Array& values) {
  const Array floats = values.CastTo(DType::kFloat32);
  const std::string_view bytes(reinterpret_cast<const char*>(floats.data()), floats.bytes());
  return static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{checksum}, bytes));
}

}  // namespace partita
