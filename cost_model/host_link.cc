#include "cost_model/host_link.h"

#include <algorithm>
#include <limits>

namespace partita {
namespace {

// For a GPU whose link is not given: what 16 lanes of PCIe 4 sustain.
constexpr double kAssumedBandwidth = 25e9;

double BandwidthOf(const Device& device, bool both_ways) {
  if (both_ways && device.host_duplex_bandwidth > 0) return device.host_duplex_bandwidth;
  if (device.host_bandwidth > 0) return device.host_bandwidth;
  // A CPU reads and writes each byte.
  return device.IsGpu() ? kAssumedBandwidth : device.memory_bandwidth / 2;
}

}  // namespace

bool HasHost(const Device& device) {
  return device.IsGpu() && device.host_memory_bytes > 0 && device.host_bandwidth > 0;
}

double HostCopySeconds(const Device& device, double bytes, bool both_ways) {
  return device.kernel_seconds + bytes / BandwidthOf(device, both_ways);
}

double HostRoom(const Device& device, double peak_bytes) {
  if (device.host_memory_bytes > 0) return device.host_memory_bytes;
  if (device.IsGpu()) return std::numeric_limits<double>::infinity();
  return std::max(device.memory_bytes - peak_bytes, 0.0);
}

}  // namespace partita
