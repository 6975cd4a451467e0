#pragma once

#include <string_view>

#include "runtime/cuda/generated/generator.h"
#include "runtime/cuda/kernel_table.h"

namespace partita::cuda {

bool IsExpertsOperator(std::string_view op);

// For Experts and its two gradients. Their private operands hold the rows sorted by expert.
Prepared PrepareExperts(Device& device, Generator& generator, const Call& call);

}  // namespace partita::cuda
