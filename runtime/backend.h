#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "graph/strided_copy.h"
#include "ops_info/call.h"
#include "runtime/comm/communicator.h"

namespace partita {

// One prepared piece of work. Running it allocates nothing and looks nothing up, and gives the
// same bits every time, which is what keeps replicas of a weight identical.
class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual int64_t WorkspaceBytes() const { return 0; }

  // Operands are dense, in the device's memory, and aligned to 256 bytes. Outputs hold garbage
  // beforehand. One may be the very buffer of an input where OpInfo::MayOverwrite allows it.
  virtual void Run(std::span<const void* const> inputs, std::span<void* const> outputs,
                   void* workspace) = 0;
};

using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// One device: a table of kernels, an allocator, and a queue on which kernels and copies run in
// the order of their calls. It must outlive all that it makes. For one thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // For people, such as "CPU, 4 threads".
  virtual std::string Description() const = 0;

  // Aligned to 256 bytes. Throws std::runtime_error, naming the remedy, if memory runs out.
  virtual DeviceMemory Allocate(int64_t bytes) = 0;
  // The most that this rank has held of the device's memory, as the system counted it.
  virtual int64_t PeakBytes() = 0;

  // Not for views or for operators that only move elements. Throws InputError if there is no
  // kernel for the call.
  virtual std::unique_ptr<Kernel> Prepare(const Call& call) = 0;
  // One input and one output.
  virtual std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype) = 0;
  // No input, and one output of `count` elements. An infinite `value` saturates an integer.
  virtual std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count) = 0;

  // Both take their turn in the queue, and are done with `host` when they return.
  virtual void Upload(const void* host, void* device, int64_t bytes) = 0;
  virtual void Download(const void* device, void* host, int64_t bytes) = 0;
  // Returns once the queue is empty.
  virtual void Synchronize() = 0;

  // A communicator for this device's memory among the ranks of `group`, which is one for host
  // memory. All of those ranks must call this together.
  virtual std::unique_ptr<Communicator> Connect(std::unique_ptr<Communicator> group) = 0;
};

}  // namespace partita
