#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "api/session.h"

namespace partita {

struct ProbeScale {
  int64_t size = 1;  // At twice the size, a step has four to eight times the work.
  int64_t data = 1;  // A power of two that multiplies the work, and leaves the weights as they are.
};

// A small training job whose kernels are timed. Kernels are met as in any other job, fused, in
// their layouts and with the cache as their neighbours leave it, and no list of them is kept.
struct Probe {
  std::string name;
  std::function<RunOptions(ProbeScale scale)> job;
};

std::vector<Probe> Probes(DType precision);

// Those that keep a whole GPU busy as a real job does.
std::vector<Probe> GpuProbes(DType precision);

// One of nearly nothing but matrix products.
Probe ProductsProbe(DType precision);

}  // namespace partita
