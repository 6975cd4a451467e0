#pragma once

// Low-rank adapters, as PEFT makes them: a layer's result is W x + scale B A dropout(x).

#include <cstdint>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "io/safetensors.h"

namespace partita {

// A product of the data with a matrix of weights.
struct LinearLayer {
  std::string module;  // As PyTorch names it.
  std::string weight;
  int64_t inputs = 0;
  int64_t outputs = 0;
  bool has_inputs_first = false;  // In its weight, as GPT-2's Conv1D has.
  bool shares_weight = false;     // With something else, as a head may with the embedding.
  bool is_adapted_by_default = true;
  std::vector<NodeId> products;  // In the model without adapters.
};

struct Adapter {
  LinearLayer layer;
  int64_t rank = 0;
  double alpha = 0;

  // The names of A, [rank, inputs], and of B, [outputs, rank].
  std::string DownName() const;
  std::string UpName() const;
};

// Of a module's tensor in PEFT's files, where `part` is such as "lora_A".
std::string PeftName(const std::string& module, const char* part);

struct Adapters {
  Model base;  // The model without them.
  std::vector<Adapter> all;
  double dropout = 0;
  bool rank_stabilized = false;
  // These two are empty unless they start from a folder. They go by the parameters' names.
  StoredArrays stored;
  StoredArrays stored_base;  // PEFT also saves the weight of an adapted head.

  double ScaleOf(const Adapter& adapter) const;
};

inline const Model& BaseOf(const Model& model) {
  return model.adapters ? model.adapters->base : model;
}
const Model& BaseOf(const Model&&) = delete;

// Reads the adapters from their folder or draws them from `seed`, and all else from `base`. Throws
// InputError if the folder holds a weight of the base with other values.
WeightReader WithAdapterWeights(const Model& model, WeightReader base, uint64_t seed);

}  // namespace partita
