#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "ops_info/ops/optimizer_math.h"
#include "program/program.h"
#include "runtime/backend.h"
#include "runtime/comm/world.h"

namespace partita {

// Replays one rank's Program. All kernels, communicators and memory are made once, so a step
// allocates no tensor and looks nothing up. The back end and the world must outlive it.
class Executor {
 public:
  using Settings = std::array<double, kSettingCount>;
  using Totals = std::array<double, kTotalCount>;

  // A shard of the batch that a step reads, with rows counted from the batch's first.
  struct Load {
    TensorId tensor = kNone;
    Shard shard;
    int64_t first_row = 0;  // Of its micro-batch.
  };
  using StoreHandler = std::function<void(const StoreStep& store, int64_t first_row, Array values)>;

  // Allocates the arena and prepares the kernels. `seed_type` is that of the summed loss.
  Executor(Program program, Backend& backend, DType seed_type);
  // Makes the communicators. All ranks must call it together, before any step.
  void Connect(World& world);

  const Program& program() const { return program_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  // In the order in which a step takes them.
  const std::vector<Load>& loads() const { return loads_; }

  // Between steps, for persistent buffers.
  void Write(BufferId buffer, const Array& values);
  Array Read(BufferId buffer, DType dtype, Shape shape) const;

  // One step, with an array for each of loads(). `seed` is the gradient of the summed loss.
  Totals Run(const Settings& settings, double seed, std::span<const Array> loaded,
             const StoreHandler& on_store);

 private:
  struct Prepared {
    const Step* step = nullptr;
    Kernel* kernel = nullptr;
  };
  struct Pass;

  Kernel* Prepare(const Step& step);
  void RunStep(const Prepared& prepared, Pass& pass);
  void PollIfDue(Pass& pass);
  std::unique_ptr<Request> StartTraffic(const TrafficStep& traffic);
  std::byte* AddressOf(BufferId buffer, int microbatch = 0) const;

  const Program program_;
  Backend& backend_;
  World* world_ = nullptr;
  const DType seed_type_;
  DeviceMemory arena_;
  DeviceMemory workspace_;
  int64_t workspace_bytes_ = 0;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::map<const Call*, Kernel*> kernel_of_call_;
  std::vector<std::vector<Prepared>> segments_;
  std::vector<Load> loads_;
  std::vector<std::unique_ptr<Communicator>> communicators_;  // For each group.
  std::vector<std::deque<std::unique_ptr<Request>>> requests_;
  // The addresses of the step that is running.
  std::vector<const void*> reads_;
  std::vector<void*> writes_;
};

}  // namespace partita
