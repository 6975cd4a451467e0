#include "api/eager/device.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "api/eager/device_state.h"
#include "runtime/comm/local_world.h"
#include "runtime/cpu/backend.h"
#include "runtime/cpu/threads.h"
#include "runtime/cuda/loader.h"
#include "runtime/reference/backend.h"

namespace partita::eager {
namespace {

constexpr int kMostCpuDevices = 4096;

// Where threads take their first device from.
struct Turns {
  std::mutex mutex;
  const std::vector<Device>* devices = nullptr;
  size_t next = 0;
};

constinit Turns turns;
thread_local std::weak_ptr<DeviceState> current;

void AddGpus(const DevicesOptions& options, std::vector<Device>& devices) {
  if (options.gpus == 0) return;
  const CudaProbe probe = ProbeCuda();
  if (!options.gpus && probe.has_unusable)
    throw InputError("{}; or set DevicesOptions::gpus to 0", probe.why_none);
  const int found = probe.gpus.size();
  const int count = options.gpus.value_or(found);
  if (count < 0 || count > found)
    throw InputError("cannot open {} GPUs: {}", count,
                     found == 0 ? probe.why_none : fmt::format("there are {}", found));
  for (int i = 0; i < count; ++i) {
    devices.emplace_back(std::make_shared<DeviceState>(
        fmt::format("gpu:{}", i), MakeCudaBackend({.ordinal = i}), nullptr,
        options.reserve_bytes.value_or(probe.gpus[i].memory_bytes / 2)));
  }
}

void AddCpus(const DevicesOptions& options, std::vector<Device>& devices) {
  if (options.cpus < 0 || options.cpus > kMostCpuDevices)
    throw InputError("cannot open {} CPU devices; ask for 0 to {}", options.cpus, kMostCpuDevices);
  const int cores = DefaultThreads(*MakeSoloWorld()).threads;
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (int i = 0; i < options.cpus; ++i) {
    devices.emplace_back(std::make_shared<DeviceState>(
        fmt::format("cpu:{}", i),
        MakeCpuBackend(options.threads_per_cpu.value_or(std::max(cores / options.cpus, 1))),
        MakeReferenceBackend(), options.reserve_bytes.value_or(memory / 2 / options.cpus)));
  }
}

}  // namespace

const std::string& Device::name() const { return state_->name; }

bool Device::is_gpu() const { return state_->is_gpu(); }

void Device::Synchronize() const {
  const std::scoped_lock turn(state_->queue);
  state_->backend->Synchronize();
}

PoolUsage Device::memory() const {
  const std::scoped_lock turn(state_->queue);
  return state_->pool.usage();
}

void Device::SetReserve(int64_t bytes) const {
  const std::scoped_lock turn(state_->queue);
  state_->pool.SetReserve(bytes);
}

void Device::SetDefragmentation(bool on) const {
  const std::scoped_lock turn(state_->queue);
  state_->pool.set_defragments(on);
}

void Device::Defragment() const {
  const std::scoped_lock turn(state_->queue);
  state_->pool.Compact();
}

Devices::Devices(const DevicesOptions& options) {
  const std::scoped_lock lock(turns.mutex);
  if (turns.devices != nullptr)
    throw InputError("the devices are open already; share that eager::Devices");
  AddGpus(options, all_);
  AddCpus(options, all_);
  if (all_.empty()) throw InputError("there is no device to open; ask for a CPU device");
  turns.devices = &all_;
  turns.next = 1;
  current = all_[0].state();
}

Devices::~Devices() {
  const std::scoped_lock lock(turns.mutex);
  turns.devices = nullptr;
  for (const Device& device : all_) device.state()->is_open = false;
}

Device CurrentDevice() {
  if (std::shared_ptr<DeviceState> state = current.lock(); state && state->is_open)
    return Device(std::move(state));
  const std::scoped_lock lock(turns.mutex);
  if (turns.devices == nullptr) throw InputError("no device is open; make an eager::Devices first");
  const Device& device = (*turns.devices)[turns.next++ % turns.devices->size()];
  current = device.state();
  return device;
}

void SetCurrentDevice(const Device& device) {
  if (!device.state()->is_open)
    throw InputError("{} cannot become current, as its eager::Devices has ended", device.name());
  current = device.state();
}

DeviceScope::DeviceScope(const Device& device) : outer_(current) { SetCurrentDevice(device); }

DeviceScope::~DeviceScope() { current = outer_; }

}  // namespace partita::eager
