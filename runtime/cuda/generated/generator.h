#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "runtime/backend.h"
#include "runtime/cuda/generated/source.h"

namespace partita::cuda {

// Makes one GPU's kernels from generated source. It must outlive them.
class Generator {
 public:
  // `use_device` makes that GPU the calling thread's current one, and returns the kernels' stream.
  Generator(int ordinal, std::function<cudaStream_t()> use_device)
      : ordinal_(ordinal), use_device_(std::move(use_device)) {}

  std::unique_ptr<Kernel> Prepare(const GeneratedSource& source);

  // The GPU's compute capability, such as 90.
  int Capability() const;

 private:
  cudaLibrary_t LibraryOf(const std::string& source);

  struct Library {
    std::string binary;  // The driver may read it for as long as the library is loaded.
    std::shared_ptr<std::remove_pointer_t<cudaLibrary_t>> loaded;
  };

  int ordinal_;
  std::function<cudaStream_t()> use_device_;
  std::map<std::string, Library> libraries_;  // By source.
};

}  // namespace partita::cuda
