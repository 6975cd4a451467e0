#pragma once

#include <chrono>
#include <cstdint>

namespace partita {

// Every rank of a world must be given the same limits.
struct TrafficLimits {
  // Longer messages travel in chunks. At least 8, and below 2^31, as MPI counts in an int.
  int64_t chunk_bytes = int64_t{1} << 30;
  // A wait in which nothing arrives or leaves for this long throws, naming what it waited for.
  std::chrono::duration<double> timeout = std::chrono::minutes(30);
};

}  // namespace partita
