#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ops_info/step/optimizers/registry.h"
#include "ops_info/step/optimizers/update_builder.h"

namespace partita {

// What a parameter is to its model.
enum class ParameterRole : uint8_t {
  // It has two dimensions, only products apply it to the data, and a later product has weights too.
  kHiddenMatrix,
  kOther,           // Embeddings, heads, routers, filters, scales and biases.
  kExpertMatrices,  // A stack of hidden matrices, which lie along its last two dimensions.
};

// What an optimizer means. Its memory, traffic, price and checkpoints are all derived from this.
// Infos are immutable, so any thread may use them.
class OptimizerInfo {
 public:
  virtual ~OptimizerInfo() = default;

  // As users write it.
  virtual std::string_view Name() const = 0;

  // Names the state of one parameter, and writes one step as if a single device held everything.
  virtual void WriteUpdate(UpdateBuilder& update) const = 0;

  // The rest are optional.

  virtual double DefaultWeightDecay() const { return 0.01; }
  // Nothing if it takes no momentum.
  virtual std::optional<double> DefaultMomentum() const { return std::nullopt; }
  // Another optimizer, if that is to update such parameters in its place.
  virtual std::optional<OptimizerKind> Delegate(ParameterRole role) const { return std::nullopt; }
  // For checkpoints. It must differ wherever the state does.
  virtual std::string StoredName(bool has_momentum) const { return std::string(Name()); }
};

}  // namespace partita
