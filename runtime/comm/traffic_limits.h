#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace partita {

// Every rank of a world must be given the same limits.
struct TrafficLimits {
  // Longer messages travel in chunks. At least 8, and below 2^31, as MPI counts in an int.
  int64_t chunk_bytes = int64_t{1} << 30;
  // A wait in which nothing arrives or leaves for this long throws, naming what it waited for.
  std::chrono::duration<double> timeout = std::chrono::minutes(30);
  // Whether traffic goes as suits a network: in short messages, which a thread moves on while its
  // rank computes. By default only in a job on several nodes, as over shared memory that thread
  // would take the rank's own core to do the copying.
  std::optional<bool> networked;
};

}  // namespace partita
