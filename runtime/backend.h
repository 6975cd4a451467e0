#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/array.h"
#include "graph/group_use.h"
#include "graph/strided_copy.h"
#include "ops_info/call.h"
#include "runtime/comm/world.h"

namespace partita {

// One prepared piece of work. Running it allocates nothing and looks nothing up, and gives the
// same bits every time, which is what keeps replicas of a weight identical. The exception is a call
// with the flag `may_vary`, which no other rank repeats.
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

// Carries a step's data to the device, in parts. The next step's may travel while one runs.
class Feed {
 public:
  virtual ~Feed() = default;

  // A part keeps its values until it is given others.
  virtual void Put(size_t part, Array values) = 0;
  // Sends all parts off. They are there for the Takes that are queued after this.
  virtual void Send() = 0;
  // Takes its turn in the queue. A step takes every part once, in order.
  virtual void Take(size_t part, void* device) = 0;
};

// The time on std::chrono::steady_clock, which a node's ranks share.
double SteadySeconds();

// Tells when a device's queue gets to given points.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;

  virtual void Mark() = 0;
  // Waits for the marks since the last Read, and gives their times as SteadySeconds would.
  virtual std::vector<double> Read() = 0;
};

// Communicators for a device's memory, by their ranks. All ranks must end theirs together.
struct Connections {
  virtual ~Connections() = default;

  std::map<std::vector<int>, std::unique_ptr<Communicator>> groups;
};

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
  // What the device could still give, if it has memory of its own.
  virtual std::optional<int64_t> FreeBytes() { return std::nullopt; }

  // Not for views or for operators that only move elements. Throws InputError if there is no
  // kernel for the call.
  virtual std::unique_ptr<Kernel> Prepare(const Call& call) = 0;
  // One input and one output.
  virtual std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype) = 0;
  // No input, and one output of `count` elements. An infinite `value` saturates an integer.
  virtual std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count) = 0;

  // Runs one of `kernels`, which must outlive it. It has one more input than they do: an int64 `n`.
  // Kernel `i` serves an `n` of up to `first + (i + 1) * grain`, and the last also any larger one.
  // None runs if `n` is at most `first`. By default the host reads `n`, with Download.
  virtual std::unique_ptr<Kernel> PrepareChoice(std::vector<Kernel*> kernels, int64_t first,
                                                int64_t grain);

  // Both take their turn in the queue, and are done with `host` when they return.
  virtual void Upload(const void* host, void* device, int64_t bytes) = 0;
  virtual void Download(const void* device, void* host, int64_t bytes) = 0;
  // Returns once the queue is empty.
  virtual void Synchronize() = 0;

  // Host memory for the next two, aligned to 256 bytes. Throws as Allocate does. The default serves
  // a back end that works in the host's memory.
  virtual DeviceMemory AllocateOnHost(int64_t bytes);
  // Each starts after the kernels queued before it, and may go on beside later ones. Its memory is
  // its own until Wait. By default they use Upload and Download.
  virtual std::unique_ptr<Request> StartUpload(const void* host, void* device, int64_t bytes);
  virtual std::unique_ptr<Request> StartDownload(const void* device, void* host, int64_t bytes);

  // Has at least these groups, ready for these uses. All ranks of the world must call it together.
  // By default the groups are the world's own, for host memory.
  virtual std::shared_ptr<Connections> Connect(World& world, std::span<const GroupUse> uses);

  // By default these use Upload, and Synchronize with the host's clock.
  virtual std::unique_ptr<Feed> MakeFeed(std::span<const int64_t> part_bytes);
  virtual std::unique_ptr<Stopwatch> MakeStopwatch();

  // Whether this kind of device gains by recording a step and replaying it.
  virtual bool Records() const { return false; }
  // What keeps it from doing so, if anything does.
  virtual std::string RecordingObstacle() const { return ""; }
  // Notes what `work` queues, runs none of it, and returns what queues it all at once. The work
  // must have run before, must wait for all traffic that it starts, and must not wait for the
  // device. The result must end before the communicators that it uses.
  virtual std::function<void()> Record(const std::function<void()>& work) { return work; }
};

}  // namespace partita
