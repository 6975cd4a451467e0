#pragma once

#include <map>

#include "api/check/check_recording.h"

namespace partita {

// A float64 step, with the parameters, inputs and random key that it began from.
struct Truth {
  Recording recording;
  std::map<TensorId, Array> leaves;
};

// Whether the least change of some value can make a gradient or a later value jump, as at a ReLU,
// a maximum, a comparison or a choice of the top k.
bool HasBranches(const StepGraph& step);

// The truth as it would be had it taken `guide`'s side of each branch. Each side is decided anew,
// by the reference, from the values that `guide` brought to the branch. So a kernel that decides
// wrongly still differs from the result, and so do those values if they are wrong. In the same
// way, it follows what rounding to FP8 does to the guide's factors.
Recording FollowBranches(const Truth& truth, const Recording& guide);

}  // namespace partita
