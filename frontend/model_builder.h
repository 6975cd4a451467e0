#pragma once

#include <cstdint>
#include <string>

#include "frontend/dropouts.h"
#include "frontend/model.h"
#include "ops_info/builder.h"

namespace partita {

// Builds a model in C++, with the functions of ops_info/ops/functions.h. Floats are float32, since
// the job's precision decides, and every input has its rows first.
class ModelBuilder : public GraphBuilder {
 public:
  ModelBuilder(std::string name, ModelOptions options);

  const ModelOptions& options() const { return options_; }
  // The rows of the inputs, which may be fewer than the job's. Throws InputError if it names none.
  int64_t batch() const;

  // Unless weights are given, it starts from the normal distribution `start`.
  Value Parameter(const std::string& name, Shape shape, Initialization start,
                  bool trainable = true);
  // Follows the job: its rate may be overridden, and in evaluation it returns `x`.
  Value Dropout(Value x, double rate) { return dropouts_.Apply(x, rate); }

  Model FinishModel() &&;

 private:
  const ModelOptions options_;
  Model model_;
  Dropouts dropouts_{options_};
};

}  // namespace partita
