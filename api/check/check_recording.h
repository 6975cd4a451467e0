#pragma once

#include <map>
#include <string>

#include "api/session.h"

namespace partita {

// All that one training step computed. Tensors go by name, as their ids differ between precisions.
struct Recording {
  StepGraph step;
  DType precision = DType::kFloat32;
  // The graph is for one micro-batch of several. Only the first one's activations are here.
  bool is_first_of_several = false;
  double loss = 0;
  double gradient_norm = 0;
  double gradient_factor = 1;   // Turns `gradients` into those of the mean loss.
  double imbalance_weight = 0;  // Of each router's imbalance in the mean loss.
  std::map<std::string, Array> values;
  std::map<std::string, Array> gradients;
  std::map<std::string, Array> states;  // After the step, such as running statistics.
};

// The step that keys dropout's masks.
inline constexpr int64_t kRecordedStep = 1;

// Takes a step on the data's first rows, in a session that stores everything and has just loaded
// `weights`. All ranks must call it, and the first gets the tensors.
Recording RecordStep(Session& session, const WeightReader& weights, const Dataset& data);

}  // namespace partita
