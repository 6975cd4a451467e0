#pragma once

// One layer of self-attention, in any of its forms, for plans that split its sequence.

#include <cstdint>
#include <string>
#include <vector>

#include "tests/training/scenario.h"

namespace partita {

struct AttentionLayer {
  enum class Bias : uint8_t { kNone, kByKey, kByHeadAndKey, kByQueryAndKey };

  std::string Describe() const;

  int64_t rows = 1;
  int64_t length = 16;
  int64_t key_heads = 2;
  int64_t group = 2;
  int64_t width = 8;
  int64_t value_width = 8;
  bool causal = true;
  int64_t window = 0;
  bool has_documents = false;
  bool has_sinks = false;
  double cap = 0;
  double dropout = 0;
  Bias bias = Bias::kNone;
  bool trains_bias = false;
  bool is_packed = false;  // One product makes the queries, the keys and the values.
};

Scenario ScenarioOf(const AttentionLayer& layer, DType precision);

// A cluster file whose links are so slow that even a small layer takes as many rounds as it can.
std::string ClusterOfManyRounds();

// Every axis of the mesh splits attention's sequence.
Placement SplittingTheSequence(const Mesh& mesh);

// The calls of attention's forward pass in a program.
std::vector<const Call*> AttentionCallsOf(const Program& program);

}  // namespace partita
