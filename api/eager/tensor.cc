#include "api/eager/tensor.h"

#include <algorithm>
#include <array>

#include "api/eager/storage.h"

namespace partita::eager {
namespace {

constexpr size_t kMostDimensions = 16;
constexpr double kMostElements = 0x1p52;

std::shared_ptr<const TensorType> CheckedType(DType dtype, Shape shape) {
  double elements = 1;
  for (const int64_t extent : shape)
    elements *= extent < 0 ? 2 * kMostElements : std::max<int64_t>(extent, 1);
  if (shape.size() > kMostDimensions || elements > kMostElements) {
    throw InputError(
        "a tensor cannot have the shape {}: it has no negative extent, and at most {} dimensions "
        "and 2^52 elements",
        ToString(shape), kMostDimensions);
  }
  return std::make_shared<const TensorType>(TensorType{dtype, std::move(shape)});
}

DType HeldAs(DType dtype) {
  return IsFloat(dtype) || dtype == DType::kBool ? dtype : DType::kInt64;
}

Tensor NewOn(const std::optional<Device>& device, DType dtype, Shape shape) {
  return NewTensor((device ? *device : CurrentDevice()).state(),
                   CheckedType(dtype, std::move(shape)));
}

// Holds one tensor and the queue of the device where it lies.
struct Held {
  explicit Held(const Tensor& tensor)
      : lock(tensor.storage()->mutex), device(*tensor.storage()->device), turn(device.queue) {}

  std::scoped_lock<std::mutex> lock;
  DeviceState& device;
  std::scoped_lock<std::recursive_mutex> turn;
};

[[noreturn]] void RefuseWrite(const TensorType& values, const TensorType& target) {
  throw InputError("cannot write {} into a tensor of {}", ToString(values), ToString(target));
}

}  // namespace

Tensor::Tensor(const Array& values, const std::optional<Device>& device)
    : Tensor(NewOn(device, HeldAs(values.dtype()), values.shape())) {
  Write(values);
}

Tensor Tensor::Filled(Shape shape, double value, DType dtype, const std::optional<Device>& device) {
  const Tensor tensor = NewOn(device, HeldAs(dtype), std::move(shape));
  if (tensor.size() == 0) return tensor;
  const Held held(tensor);
  void* const address = AddressOf(tensor).get();
  held.device.backend->PrepareFill(value, tensor.dtype(), tensor.size())
      ->Run({}, {&address, 1}, nullptr);
  return tensor;
}

const std::shared_ptr<Storage>& Tensor::storage() const {
  if (!storage_) throw InputError("the tensor has not been given a value");
  return storage_;
}

const TensorType& Tensor::type() const {
  storage();
  return *type_;
}

Device Tensor::device() const {
  const std::scoped_lock lock(storage()->mutex);
  return Device(storage_->device);
}

void Tensor::MoveTo(const Device& device) const {
  const std::scoped_lock lock(storage()->mutex);
  storage_->MoveTo(device.state());
}

Array Tensor::ToArray() const {
  const Array values(dtype(), shape());
  const Held held(*this);
  held.device.backend->Download(AddressOf(*this).get(), values.data(), values.bytes());
  return values;
}

void Tensor::Write(const Array& values) const {
  if (values.shape() != shape()) RefuseWrite({values.dtype(), values.shape()}, type());
  const Array converted = values.CastTo(dtype());
  const Held held(*this);
  held.device.backend->Upload(converted.data(), AddressOf(*this).get(), converted.bytes());
}

void Tensor::Write(const Tensor& values) const {
  if (values.type() != type()) RefuseWrite(values.type(), type());
  const StorageLocks locks(std::array{values, *this});
  if (!SharesStorageWith(values)) return CopyElements(values, *this);
  const Tensor between = NewTensor(storage_->device, type_);  // The two may overlap.
  CopyElements(values, between);
  CopyElements(between, *this);
}

Tensor Tensor::Copy(const std::optional<Device>& device) const {
  const Tensor copy = NewOn(device, dtype(), shape());
  copy.Write(*this);
  return copy;
}

Tensor Tensor::Reshaped(Shape shape) const {
  Tensor view(storage(), offset_, CheckedType(dtype(), std::move(shape)));
  if (view.size() != size())
    throw InputError("a tensor of {} has no view of shape {}", ToString(type()),
                     ToString(view.shape()));
  return view;
}

Tensor Tensor::Rows(int64_t first, int64_t count) const {
  Shape part = shape();
  if (part.empty() || first < 0 || count < 0 || first > part[0] - count)
    throw InputError("a tensor of {} has no {} rows from row {}", ToString(type()), count, first);
  part[0] = count;
  const int64_t row_bytes = NumElements(std::span(part).subspan(1)) * SizeOf(dtype());
  return {storage_, offset_ + first * row_bytes, CheckedType(dtype(), std::move(part))};
}

PinnedAddress Tensor::Pin() const {
  void* address = nullptr;
  {
    const Held held(*this);
    held.device.backend->Synchronize();
    ++storage_->pins;
    storage_->block.Pin();
    address = AddressOf(*this).get();
  }
  return {address, [tensor = *this](void*) {
            const Held held(tensor);
            --tensor.storage_->pins;
            tensor.storage_->block.Unpin();
          }};
}

}  // namespace partita::eager
