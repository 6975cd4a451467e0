#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "api/session.h"

namespace partita {

// A small training job whose kernels are timed. Kernels are met as in any other job, fused, in
// their layouts and with the cache as their neighbours leave it, and no list of them is kept.
struct Probe {
  std::string name;
  // At twice the size, a step has four to eight times the work.
  std::function<RunOptions(int64_t size)> job;
};

std::vector<Probe> Probes(DType precision);

// One of nearly nothing but matrix products.
Probe ProductsProbe(DType precision);

}  // namespace partita
