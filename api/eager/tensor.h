#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "api/eager/device.h"
#include "graph/array.h"

namespace partita::eager {

struct Storage;

// The address of a tensor's elements on its device. While this lives, their storage stays where it
// is: the pool compacts around it, and other devices work on copies.
using PinnedAddress = std::shared_ptr<void>;

// A dense row-major array on a device. Copies of a Tensor, and its views, share one storage, which
// lives as long as any of them. Any threads may use them at once, and each call is atomic. Methods
// throw InputError and OutOfMemory. Where a device is optional, the default is the current one.
class Tensor {
 public:
  // It has no storage, and can only be assigned to.
  Tensor() = default;
  // A copy of `values`. Any integer type becomes int64.
  explicit Tensor(const Array& values, const std::optional<Device>& device = {});
  static Tensor Filled(Shape shape, double value, DType dtype = DType::kFloat32,
                       const std::optional<Device>& device = {});

  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int64_t size() const { return NumElements(shape()); }
  int64_t bytes() const { return size() * SizeOf(dtype()); }

  // Where its storage is now. An operator on another device moves it there.
  Device device() const;
  // Moves the storage, and so all its views. It must not be pinned.
  void MoveTo(const Device& device) const;

  // These move nothing. What is written must have the tensor's shape; an Array may be of any type.
  Array ToArray() const;
  void Write(const Array& values) const;
  void Write(const Tensor& values) const;
  Tensor Copy(const std::optional<Device>& device = {}) const;

  // Views.
  Tensor Reshaped(Shape shape) const;
  Tensor Rows(int64_t first, int64_t count) const;
  bool SharesStorageWith(const Tensor& other) const { return storage() == other.storage(); }

  // Waits for the device. Work that is queued later may touch the elements too.
  PinnedAddress Pin() const;

  // For partita's own use.
  Tensor(std::shared_ptr<Storage> storage, int64_t offset, std::shared_ptr<const TensorType> type)
      : storage_(std::move(storage)), offset_(offset), type_(std::move(type)) {}
  const std::shared_ptr<Storage>& storage() const;
  int64_t offset() const { return offset_; }

 private:
  std::shared_ptr<Storage> storage_;
  int64_t offset_ = 0;  // In bytes.
  std::shared_ptr<const TensorType> type_;
};

}  // namespace partita::eager
