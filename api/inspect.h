#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "api/job.h"

namespace partita {

struct Inspection {
  struct Port {
    std::string name;
    TensorType type;
  };
  struct Operator {
    std::string name;
    std::string op;
    std::string factors;
  };

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<StoredTensorNote> stored;
  int64_t trained_elements = 0;
  int64_t fixed_elements = 0;
  std::vector<Operator> operators;
  std::map<std::string, int64_t> operator_counts;
  double forward_flops = 0;  // For the whole batch.
  std::vector<std::string> warnings;
};

// Reads no weights, and needs no loss. A dimension that is left open takes a small value.
Inspection Inspect(const JobOptions& options);

}  // namespace partita
