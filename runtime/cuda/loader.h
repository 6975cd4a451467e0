#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backend.h"
#include "runtime/cuda/gpu_place.h"

namespace partita {

// What the driver says of a GPU.
struct GpuFacts {
  std::string name;
  std::string uuid;
  std::string bus;
  int capability = 0;  // Such as 90 for 9.0.
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
};

struct CudaProbe {
  std::vector<GpuFacts> gpus;  // Those that this program can use, by their numbers.
  std::string why_none;        // With the remedy, if there are none.
  bool has_unusable = false;   // There seems to be a GPU, but something keeps it from use.
};

// Asks the driver alone, so it is quick. Never throws.
CudaProbe ProbeCuda();

// Loads libpartita_cuda.so from the folder of the program or library that holds this code, or from
// ../lib. Throws InputError if no GPU can be used.
std::unique_ptr<Backend> MakeCudaBackend(const GpuPlace& place = {});

}  // namespace partita
