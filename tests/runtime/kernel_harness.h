#pragma once

#include <optional>
#include <random>
#include <string>
#include <vector>

#include "graph/array.h"
#include "ops_info/op_info.h"
#include "runtime/backend.h"

namespace partita {

// A call with values for its inputs.
struct Trial {
  Call call;
  std::vector<Array> inputs;
};

// The operator on whole operands.
Trial MakeTrial(const std::string& op, const Attributes& attributes, std::vector<Array> inputs);

// A sample with its floats in `dtype`, on whole operands or on a random uneven shard of every
// splittable factor. Nothing if it has no form in `dtype`.
std::optional<Trial> DrawTrial(const std::string& op, const Sample& sample, DType dtype,
                               bool sharded, std::mt19937& random);

// Runs the trial, with garbage in the outputs and the workspace beforehand, and output `by_output`
// over input `overwritten` if there is one. Accumulators and optimizers always run in place.
// Fails the test if the kernel writes outside its outputs, or gives other bits a second time.
std::vector<Array> RunTrial(Backend& backend, const Trial& trial,
                            std::optional<int> overwritten = std::nullopt, int by_output = 0);

// Runs a kernel that has one output, which starts as `target`.
Array RunOver(Backend& backend, Kernel& kernel, const std::vector<Array>& inputs,
              const Array& target);

// Holds the back end to the reference: out of place, and in place wherever that is allowed.
void ExpectMatchesReference(Backend& backend, const Trial& trial);

bool SameBits(const Array& a, const Array& b);

}  // namespace partita
