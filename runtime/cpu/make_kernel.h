#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "graph/arithmetic.h"
#include "runtime/backend.h"

namespace partita::cpu {

using Inputs = std::span<const void* const>;
using Outputs = std::span<void* const>;

// The kernel that calls `body(inputs, outputs, workspace)`.
template <typename Body>
std::unique_ptr<Kernel> MakeKernel(int64_t workspace_bytes, Body body) {
  class BodyKernel final : public Kernel {
   public:
    BodyKernel(int64_t workspace_bytes, Body body)
        : workspace_bytes_(workspace_bytes), body_(std::move(body)) {}

    int64_t WorkspaceBytes() const override { return workspace_bytes_; }
    void Run(Inputs inputs, Outputs outputs, void* workspace) override {
      body_(inputs, outputs, workspace);
    }

   private:
    int64_t workspace_bytes_;
    Body body_;
  };
  return std::make_unique<BodyKernel>(workspace_bytes, std::move(body));
}

// The kernel that calls `body(inputs, outputs)`.
template <typename Body>
std::unique_ptr<Kernel> MakeKernel(Body body) {
  return MakeKernel(0, [body = std::move(body)](Inputs inputs, Outputs outputs, void*) {
    body(inputs, outputs);
  });
}

// A place in a workspace.
template <typename T>
struct Slot {
  int64_t offset = 0;

  T* In(void* workspace) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset);
  }
};

// Lays out a workspace, each slot aligned as operands are.
class WorkspaceLayout {
 public:
  template <typename T>
  Slot<T> Add(int64_t count) {
    return {std::exchange(bytes_, bytes_ + RoundUp(count * sizeof(T), kAlignment))};
  }

  int64_t bytes() const { return bytes_; }

  // One worker's part of a workspace that repeats this layout for each.
  void* OfWorker(void* workspace, int worker) const {
    return static_cast<std::byte*>(workspace) + worker * bytes_;
  }

 private:
  static constexpr int64_t kAlignment = 256;
  int64_t bytes_ = 0;
};

}  // namespace partita::cpu
