#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "api/eager/device_state.h"
#include "api/eager/tensor.h"
#include "runtime/memory/copy.h"

namespace partita::eager {

// The bytes that a tensor and its views share.
struct Storage {
  Storage(std::shared_ptr<DeviceState> place, int64_t size);
  ~Storage();

  // Needs the mutex, and no queue.
  void MoveTo(const std::shared_ptr<DeviceState>& target);

  const int64_t bytes;
  // Guards all below. Several are taken in order of address.
  std::mutex mutex;
  std::shared_ptr<DeviceState> device;
  Pool::Block block;  // Also needs the device's queue.
  int pins = 0;
};

// Its elements hold garbage.
Tensor NewTensor(const std::shared_ptr<DeviceState>& device,
                 std::shared_ptr<const TensorType> type);

// Needs the storage's mutex and its device's queue.
inline DeviceAddress AddressOf(const Tensor& tensor) {
  return {tensor.storage()->block.address(), tensor.offset()};
}

// Between any two devices, and tensors that do not overlap. Needs both storages' mutexes, unless no
// other thread can know of one, and no queue.
void CopyElements(const Tensor& from, const Tensor& to);

// Holds tensors' storages, so that no other thread moves or writes them.
class StorageLocks {
 public:
  explicit StorageLocks(std::span<const Tensor> tensors);
  ~StorageLocks();
  StorageLocks(const StorageLocks&) = delete;
  StorageLocks& operator=(const StorageLocks&) = delete;

 private:
  boost::container::small_vector<Storage*, 4> storages_;
};

// Brings tensors to a device, as kernels need them, and then holds them and the device's queue.
class Operands {
 public:
  Operands(std::span<const Tensor> tensors, const std::shared_ptr<DeviceState>& device);

  // The tensor itself, or a copy of one that is pinned elsewhere or starts at an odd address.
  const Tensor& operator[](size_t index) const { return *usable_[index]; }

 private:
  StorageLocks locks_;
  std::list<Tensor> copies_;
  boost::container::small_vector<const Tensor*, 4> usable_;
  std::unique_lock<std::recursive_mutex> turn_;
};

}  // namespace partita::eager
