#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/memory/pool.h"

namespace partita::eager {

struct DeviceState;

// A GPU or a CPU device, with its own pool of memory and its own queue. Copies are the same device,
// and any thread may use one.
class Device {
 public:
  explicit Device(std::shared_ptr<DeviceState> state) : state_(std::move(state)) {}

  // Such as "gpu:0" or "cpu:2".
  const std::string& name() const;
  bool is_gpu() const;

  // Returns once all that was queued is done.
  void Synchronize() const;

  PoolUsage memory() const;
  // The most that its tensors may take. Live ones move along, so none may be pinned.
  void SetReserve(int64_t bytes) const;
  // Whether the pool compacts when no hole fits but the free bytes would. It does by default.
  void SetDefragmentation(bool on) const;
  void Defragment() const;

  bool operator==(const Device&) const = default;

  // For partita's own use.
  const std::shared_ptr<DeviceState>& state() const { return state_; }

 private:
  std::shared_ptr<DeviceState> state_;
};

struct DevicesOptions {
  std::optional<int> gpus;  // By default, all that there are.
  int cpus = 1;
  std::optional<int> threads_per_cpu;  // By default, the CPU devices share the cores.
  // Of each device. By default half of a GPU's memory, and the CPU devices share half of the
  // host's.
  std::optional<int64_t> reserve_bytes;
};

// Opens the process's devices, GPUs first. There is one such set at a time. Tensors may outlive it.
class Devices {
 public:
  // The calling thread takes the first device. Throws InputError.
  explicit Devices(const DevicesOptions& options = {});
  ~Devices();
  Devices(const Devices&) = delete;
  Devices& operator=(const Devices&) = delete;

  int size() const { return all_.size(); }
  const Device& operator[](int index) const { return all_.at(index); }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  std::vector<Device> all_;
};

// The calling thread's. A thread that has none takes the next device in turn. Throws InputError if
// none is open.
Device CurrentDevice();
void SetCurrentDevice(const Device& device);

// Makes a device the calling thread's while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  std::weak_ptr<DeviceState> outer_;
};

}  // namespace partita::eager
