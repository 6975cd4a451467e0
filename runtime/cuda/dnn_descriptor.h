#pragma once

#include <cudnn_graph.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/cuda/device.h"

namespace partita::cuda {

// A descriptor of cuDNN's graph interface. Copies share it, and it keeps alive the descriptors
// that it refers to.
class DnnDescriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit DnnDescriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t handle = nullptr;
    Check(cudnnBackendCreateDescriptor(type, &handle), kDoing);
    handle_.reset(handle, cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  DnnDescriptor& Set(Name name, Type type, const void* values, int64_t count) {
    Check(cudnnBackendSetAttribute(get(), name, type, count, values), kDoing);
    return *this;
  }
  template <typename T>
  DnnDescriptor& Set(Name name, Type type, T value) {
    return Set(name, type, static_cast<const void*>(&value), 1);
  }
  DnnDescriptor& Set(Name name, int64_t value) { return Set(name, CUDNN_TYPE_INT64, value); }
  DnnDescriptor& Set(Name name, const std::vector<int64_t>& values) {
    return Set(name, CUDNN_TYPE_INT64, values.data(), std::ssize(values));
  }
  DnnDescriptor& Set(Name name, const DnnDescriptor& other) {
    referred_.push_back(other);
    return Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other.get());
  }

  DnnDescriptor& Finalize() {
    Check(cudnnBackendFinalize(get()), kDoing);
    return *this;
  }
  // For descriptors that cuDNN may turn down.
  bool TryFinalize() const { return cudnnBackendFinalize(get()) == CUDNN_STATUS_SUCCESS; }

  // Fills in up to `most` values, and returns how many there are.
  int64_t Get(Name name, Type type, void* values, int64_t most) const {
    int64_t count = 0;
    Check(cudnnBackendGetAttribute(get(), name, type, most, &count, values), kDoing);
    return count;
  }

  // Up to `most` descriptors, which cuDNN fills in and the caller must make.
  std::vector<DnnDescriptor> GetDescriptors(Name name, cudnnBackendDescriptorType_t type,
                                            int64_t most) const {
    std::vector<DnnDescriptor> results;
    std::vector<cudnnBackendDescriptor_t> handles;
    for (int64_t i = 0; i < most; ++i) {
      handles.push_back(results.emplace_back(type).get());
      results.back().referred_.push_back(*this);
    }
    if (most == 0) return results;
    const int64_t count =
        Get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, static_cast<void*>(handles.data()), most);
    if (count < most) results.erase(results.begin() + count, results.end());
    return results;
  }

 private:
  static constexpr const char* kDoing = "describing a convolution";

  std::vector<DnnDescriptor> referred_;
  std::shared_ptr<void> handle_;
};

}  // namespace partita::cuda
