#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "api/train.h"

namespace partita {

struct Evaluation {
  int64_t rows = 0;
  int64_t count = 0;  // Of the labels that are not ignored, or of the elements under mse.
  double loss = 0;
  std::optional<double> accuracy;  // Under cross-entropy.
};

// The loss over every row of the data, with dropout off and BatchNorm's running statistics. With
// `outputs_file`, it also writes the model's outputs there, as safetensors. `on_rows` is told, on
// the first rank, how many of how many rows are done.
Evaluation Evaluate(const Ranks& ranks, const RunOptions& run, const DataFiles& files,
                    const std::string& outputs_file = "",
                    const std::function<void(int64_t, int64_t)>& on_rows = {});

}  // namespace partita
