#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "api/eager/prepared_calls.h"
#include "runtime/backend.h"
#include "runtime/memory/pool.h"

namespace partita::eager {

struct DeviceState {
  // A GPU has no `reference`.
  DeviceState(std::string device_name, std::unique_ptr<Backend> fast,
              std::unique_ptr<Backend> plain, int64_t reserve_bytes)
      : name(std::move(device_name)),
        backend(std::move(fast)),
        reference(std::move(plain)),
        pool(*backend, name, reserve_bytes) {}

  bool is_gpu() const { return reference == nullptr; }
  // On a CPU, float64 runs the operators' references, as it does in training. A call's first float
  // decides, since an optimizer's later operands are float64 in every precision.
  Backend& BackendFor(const std::vector<TensorType>& inputs) const {
    const auto first = std::ranges::find_if(inputs, IsFloat, &TensorType::dtype);
    return !is_gpu() && first != inputs.end() && first->dtype == DType::kFloat64 ? *reference
                                                                                 : *backend;
  }

  const std::string name;
  std::atomic<bool> is_open = true;

  // Taking this is taking one's turn in the device's queue, and it guards all below. A thread that
  // also locks storages does so first. It is recursive, as a storage may end while it is held.
  std::recursive_mutex queue;
  const std::unique_ptr<Backend> backend;
  const std::unique_ptr<Backend> reference;
  Pool pool;
  PreparedCalls calls;
};

}  // namespace partita::eager
