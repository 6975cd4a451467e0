#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "api/eager/function.h"

namespace partita::eager {

// A function as a Program for one device, fused and laid out as a training step is. Its arena lies
// outside the device's pool. Any threads may run it, one after the other.
class Compiled {
 public:
  Compiled(const Function& function, const std::vector<TensorType>& inputs,
           const std::optional<Device>& device = {});
  ~Compiled();

  // As eager::Run, for inputs of the types that it was compiled for.
  std::vector<Tensor> Run(const std::vector<Tensor>& inputs, int64_t seed = 0) const;

 private:
  struct Parts;

  Device device_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace partita::eager
