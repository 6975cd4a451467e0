#include "api/eager/storage.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace partita::eager {
namespace {

// Needs both queues.
void CopyBetween(DeviceState& source, DeviceAddress from, DeviceState& target, DeviceAddress to,
                 int64_t bytes) {
  constexpr int64_t kStagingBytes = 16 << 20;
  if (&source == &target) return CopyOnDevice(*source.backend, from, to, bytes);
  if (!source.is_gpu()) return target.backend->Upload(from.get(), to.get(), bytes);
  if (!target.is_gpu()) return source.backend->Download(from.get(), to.get(), bytes);
  std::vector<std::byte> staging(std::min(bytes, kStagingBytes));
  for (int64_t done = 0; done < bytes; done += kStagingBytes) {
    const int64_t part = std::min(kStagingBytes, bytes - done);
    source.backend->Download(from.get() + done, staging.data(), part);
    target.backend->Upload(staging.data(), to.get() + done, part);
  }
}

}  // namespace

Storage::Storage(std::shared_ptr<DeviceState> place, int64_t size)
    : bytes(size), device(std::move(place)) {
  const std::scoped_lock turn(device->queue);
  block = device->pool.Allocate(bytes);
}

Storage::~Storage() {
  const std::scoped_lock turn(device->queue);
  block = {};
}

void Storage::MoveTo(const std::shared_ptr<DeviceState>& target) {
  if (device == target) return;
  if (pins > 0)
    throw InputError("a tensor that is pinned on {} cannot move; release its address, or copy it",
                     device->name);
  const std::shared_ptr<DeviceState> source = device;
  const std::scoped_lock turns(source->queue, target->queue);
  Pool::Block moved = target->pool.Allocate(bytes);
  CopyBetween(*source, {block.address()}, *target, {moved.address()}, bytes);
  block = std::move(moved);
  device = target;
}

Tensor NewTensor(const std::shared_ptr<DeviceState>& device,
                 std::shared_ptr<const TensorType> type) {
  const int64_t bytes = NumElements(type->shape) * SizeOf(type->dtype);
  return {std::make_shared<Storage>(device, bytes), 0, std::move(type)};
}

void CopyElements(const Tensor& from, const Tensor& to) {
  DeviceState& source = *from.storage()->device;
  DeviceState& target = *to.storage()->device;
  const std::scoped_lock turns(source.queue, target.queue);
  CopyBetween(source, AddressOf(from), target, AddressOf(to), from.bytes());
}

StorageLocks::StorageLocks(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) storages_.push_back(tensor.storage().get());
  std::sort(storages_.begin(), storages_.end());
  storages_.erase(std::unique(storages_.begin(), storages_.end()), storages_.end());
  for (Storage* storage : storages_) storage->mutex.lock();
}

StorageLocks::~StorageLocks() {
  for (Storage* storage : storages_) storage->mutex.unlock();
}

Operands::Operands(std::span<const Tensor> tensors, const std::shared_ptr<DeviceState>& device)
    : locks_(tensors) {
  for (const Tensor& tensor : tensors) {
    Storage& storage = *tensor.storage();
    if (storage.pins == 0) storage.MoveTo(device);
    if (storage.device == device && tensor.offset() % Pool::kAlignment == 0) {
      usable_.push_back(&tensor);
      continue;
    }
    usable_.push_back(&copies_.emplace_back(
        NewTensor(device, std::make_shared<const TensorType>(tensor.type()))));
    CopyElements(tensor, copies_.back());
  }
  turn_ = std::unique_lock(device->queue);
}

}  // namespace partita::eager
