#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "ops_info/call.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// A call with its sizes worked out: running it only queues work on the operands' stream.
struct Prepared {
  std::function<void(const Operands&)> run;
  int64_t workspace_bytes = 0;
};

// Fixes a launcher's arguments, all but the operands.
template <typename Launcher, typename... Args>
auto Bind(Launcher* launch, Args... args) {
  return [=](const Operands& operands) { launch(operands, args...); };
}

bool HasKernel(std::string_view op);

// Throws InputError if there is no kernel for the call. `device` must outlive the result.
Prepared PrepareCall(Device& device, const Call& call);

}  // namespace partita::cuda
