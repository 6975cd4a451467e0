#include "cost_model/cluster.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <cmath>

#include "graph/error.h"
#include "proto/cluster.pb.h"
#include "proto/text_format.h"

namespace partita {
namespace {

constexpr uint32_t kClusterVersion = 1;

struct Preset {
  std::string_view name;
  std::string_view text;
};

constexpr Preset kPresets[] = {
#include "configs/clusters/presets.inc"
};

double Positive(double value, std::string_view field) {
  if (!(value > 0) || std::isinf(value)) throw InputError("{} must be a number above 0", field);
  return value;
}

double NotNegative(double value, std::string_view field) {
  if (!(value >= 0) || std::isinf(value)) throw InputError("{} must be a number from 0 up", field);
  return value;
}

int Count(int value, std::string_view field) {
  if (value < 1 || value > kMaxDevices) {
    throw InputError("{} must lie between 1 and {}", field, kMaxDevices);
  }
  return value;
}

Device ReadDevice(const proto::Device& stored) {
  Device device{stored.name(),
                Positive(stored.memory_bytes(), "device.memory_bytes"),
                NotNegative(stored.reserved_bytes(), "device.reserved_bytes"),
                Positive(stored.matrix_flops_16(), "device.matrix_flops_16"),
                Positive(stored.matrix_flops_32(), "device.matrix_flops_32"),
                Positive(stored.matrix_flops_64(), "device.matrix_flops_64"),
                Positive(stored.vector_flops(), "device.vector_flops"),
                Positive(stored.memory_bandwidth(), "device.memory_bandwidth"),
                NotNegative(stored.kernel_seconds(), "device.kernel_seconds")};
  if (device.reserved_bytes >= device.memory_bytes) {
    throw InputError("device.reserved_bytes must be less than device.memory_bytes");
  }
  return device;
}

Link ReadLink(const proto::Link& stored, const std::string& field) {
  return {Positive(stored.bandwidth(), field + ".bandwidth"),
          NotNegative(stored.latency_seconds(), field + ".latency_seconds"),
          NotNegative(stored.hop_seconds(), field + ".hop_seconds")};
}

Cluster ReadCluster(const proto::Cluster& stored) {
  Cluster cluster{.name = stored.name(),
                  .devices = Count(stored.devices(), "devices"),
                  .devices_per_node = Count(stored.devices_per_node(), "devices_per_node"),
                  .device = ReadDevice(stored.device()),
                  .inside_node = ReadLink(stored.inside_node(), "inside_node"),
                  .overlaps = stored.overlaps(),
                  .overlap_slowdown = NotNegative(stored.overlap_slowdown(), "overlap_slowdown")};
  if (stored.has_between_nodes() || cluster.devices > cluster.devices_per_node) {
    cluster.between_nodes = ReadLink(stored.between_nodes(), "between_nodes");
  }
  for (const proto::OtherDevices& other : stored.other_devices()) {
    if (other.first_rank() < 0 ||
        other.first_rank() > cluster.devices - Count(other.count(), "other_devices.count")) {
      throw InputError("other_devices names ranks outside the {} devices", cluster.devices);
    }
    proto::Device merged = stored.device();
    merged.MergeFrom(other.device());
    cluster.other_devices.push_back({other.first_rank(), other.count(), ReadDevice(merged)});
  }
  return cluster;
}

}  // namespace

const Device& Cluster::DeviceOf(int rank) const {
  for (const OtherDevices& other : other_devices) {
    if (rank >= other.first_rank && rank < other.first_rank + other.count) return other.device;
  }
  return device;
}

Device Cluster::WeakestOf(std::span<const int> ranks) const {
  Device weakest = DeviceOf(ranks[0]);
  if (other_devices.empty()) return weakest;
  for (const int rank : ranks) {
    const Device& own = DeviceOf(rank);
    for (const auto rate :
         {&Device::memory_bytes, &Device::matrix_flops_16, &Device::matrix_flops_32,
          &Device::matrix_flops_64, &Device::vector_flops, &Device::memory_bandwidth}) {
      weakest.*rate = std::min(weakest.*rate, own.*rate);
    }
    for (const auto cost : {&Device::reserved_bytes, &Device::kernel_seconds}) {
      weakest.*cost = std::max(weakest.*cost, own.*cost);
    }
  }
  return weakest;
}

Cluster ParseCluster(const std::string& text, std::string_view source) {
  try {
    proto::Cluster stored;
    const std::string error = ParseStored(text, kClusterVersion, stored);
    if (!error.empty()) throw InputError("{}", error);
    return ReadCluster(stored);
  } catch (const InputError& error) {
    throw InputError("{}: {}", source, error.what());
  }
}

std::vector<std::string> PresetNames() {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

std::optional<Cluster> FindPreset(std::string_view name) {
  for (const Preset& preset : kPresets) {
    if (absl::EqualsIgnoreCase(name, preset.name)) {
      return ParseCluster(std::string(preset.text), preset.name);
    }
  }
  return std::nullopt;
}

}  // namespace partita
