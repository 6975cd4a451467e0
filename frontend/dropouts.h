#pragma once

#include <cstdint>
#include <optional>

#include "frontend/model.h"
#include "ops_info/builder.h"

namespace partita {

// A model's dropout under one job, which may override the model's rates. Each place has a random
// stream of its own, whatever its rate.
class Dropouts {
 public:
  explicit Dropouts(const ModelOptions& options)
      : override_(options.training ? options.dropout : 0) {}

  double RateFor(double own_rate) const { return override_.value_or(own_rate); }
  int64_t NextStream() { return streams_++; }
  // Returns `x` if the job's rate is 0.
  Value Apply(Value x, double own_rate);

 private:
  std::optional<double> override_;
  int64_t streams_ = 0;
};

}  // namespace partita
