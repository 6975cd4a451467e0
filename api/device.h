#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "api/ranks.h"
#include "cost_model/cluster.h"
#include "runtime/backend.h"

namespace partita {

struct DeviceOptions {
  enum class Kind : uint8_t { kAuto, kCpu, kCuda };

  Kind kind = Kind::kAuto;
  std::optional<int> threads;
  std::optional<double> timeout_seconds;  // In place of the world's; see TrafficLimits.
  // Stands in for the back end that the rest would choose, as to test one.
  std::function<std::unique_ptr<Backend>()> make_backend;
};

// This rank's device, and the cluster of all ranks' devices, which is the same on each.
struct RunningDevice {
  std::shared_ptr<Backend> backend;
  Cluster cluster;
};

// Float64 runs on the CPU, through the reference.
RunningDevice OpenDevice(const Ranks& ranks, const DeviceOptions& options, DType precision);

}  // namespace partita
