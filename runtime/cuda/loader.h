#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/backend.h"
#include "runtime/comm/traffic_limits.h"

namespace partita {

struct CudaProbe {
  int devices = 0;            // The GPUs that this program can use.
  std::string why_none;       // With the remedy, if there are none.
  bool has_unusable = false;  // There seems to be a GPU, but something keeps it from use.
  std::string device_name;    // Of the first.
  int64_t memory_bytes = 0;   // Of the smallest.
};

// Asks the driver alone, so it is quick. Never throws.
CudaProbe ProbeCuda();

// Loads libpartita_cuda.so from the folder of the program or library that holds this code, or from
// ../lib. A node's ranks take its GPUs in turn, and share them if there are too few. Throws
// InputError if no GPU can be used.
std::unique_ptr<Backend> MakeCudaBackend(int local_rank, int local_size,
                                         const TrafficLimits& limits = {});

}  // namespace partita
