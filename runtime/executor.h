#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops_info/ops/optimizer_math.h"
#include "program/program.h"
#include "runtime/backend.h"
#include "runtime/comm/world.h"
#include "runtime/step_kernels.h"

namespace partita {

class RoundKeeper;

// When the device began and ended one step of a Program, in SteadySeconds. Traffic only starts in
// its own step, and has ended by the end of its wait. An exchange's further rounds count as part of
// the step that begins them.
struct StepTiming {
  const Step* step = nullptr;
  int segment = 0;
  int microbatch = 0;
  double start = 0;
  double end = 0;
};

// Replays one rank's Program. All kernels, communicators and memory are made once, so a step
// allocates no tensor and looks nothing up. Where the back end can, the first step is recorded, and
// later ones are queued whole. The back end and the world must outlive it.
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

  // Memory of another executor's, which outlives this one and never runs at the same time.
  struct Loan {
    std::map<BufferId, std::byte*> persistent;  // Buffers of this program that lie there.
    // Each is used if it is large enough.
    std::span<std::byte> scratch;
    std::span<std::byte> workspace;
  };

  // Allocates the arena and prepares the kernels. `seed_type` is that of the summed loss.
  Executor(Program program, Backend& backend, DType seed_type, const Loan& loan = {});
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // Takes the communicators of the program's groups. All ranks must call it together, before any
  // step.
  void Join(World& world, std::shared_ptr<Connections> connections);

  const Program& program() const { return program_; }
  int64_t workspace_bytes() const { return kernels_.workspace_bytes(); }
  // In the order in which a step takes them.
  const std::vector<Load>& loads() const { return loads_; }
  // For people: why steps are not recorded whole on a back end that would. Empty otherwise.
  const std::string& recording_notice() const { return recording_notice_; }

  // What it allocated for buffers, which without a loan is the program's arena.
  int64_t arena_bytes() const { return arena_bytes_; }
  // The part of the arena that holds nothing between steps.
  std::span<std::byte> scratch() const { return scratch_; }
  std::span<std::byte> workspace() const { return workspace_; }
  std::byte* AddressOf(BufferId buffer, int microbatch = 0) const;

  // Between steps, for persistent buffers.
  void Write(BufferId buffer, const Array& values);
  void Clear(BufferId buffer);
  Array Read(BufferId buffer, DType dtype, Shape shape, int64_t first_element = 0) const;

  // Takes a part for each of loads(), to be sent before each step.
  Feed& feed() { return *feed_; }

  // One step. `seed` is the gradient of the summed loss. `meanwhile` is called once the step is
  // queued, and may feed the next one.
  Totals Run(const Settings& settings, double seed, const StoreHandler& on_store,
             const std::function<void()>& meanwhile = {});

  // The most rounds that an exchange of this rank's took in the last step, or 0 if it has none.
  int most_rounds() const { return most_rounds_; }

  // Between steps, on all ranks: brings the weights that operators read up to the last update.
  void RefreshWeights();

  // Timed steps are queued piece by piece. All ranks must switch together.
  void SetTimed(bool timed);
  // Of the last timed step, in order.
  const std::vector<StepTiming>& timings() const { return timings_; }

 private:
  struct Prepared {
    const Step* step = nullptr;
    Kernel* kernel = nullptr;
  };
  // Steps of one entry of the schedule, without traffic, that are queued at once.
  struct Stretch {
    size_t steps = 0;
    size_t loads = 0;
    std::function<void()> replay;
  };
  using Stretches = std::map<size_t, Stretch>;  // By their first steps.
  struct Pass;

  void PlaceBuffers(const Loan& loan);
  bool IsOnHost(BufferId buffer) const;
  std::string RecordingObstacle() const;
  void QueueStep(const StoreHandler& on_store);
  void QueueEntry(const ScheduleEntry& entry, const Stretches& stretches, Pass& pass);
  void RecordStretches();
  void RunRoundsStep(const Prepared& prepared, Pass& pass);
  void RunStep(const Prepared& prepared, Pass& pass);
  void ReadTimings();
  void PollIfDue(Pass& pass);
  std::unique_ptr<Request> StartTraffic(const TrafficStep& traffic, Communicator& group);
  std::unique_ptr<Request> StartHostCopy(const HostCopyStep& copy);

  const Program program_;
  Backend& backend_;
  World* world_ = nullptr;
  const DType seed_type_;
  DeviceMemory arena_;
  int64_t arena_bytes_ = 0;
  DeviceMemory host_arena_;
  std::span<std::byte> scratch_;
  std::vector<std::byte*> addresses_;  // Of each buffer's first slot.
  DeviceMemory own_workspace_;
  std::span<std::byte> workspace_;
  StepKernels kernels_;
  std::vector<std::vector<Prepared>> segments_;
  std::vector<Load> loads_;
  std::unique_ptr<Feed> feed_;
  // They end before all memory, as freeing it waits for traffic that has failed.
  std::shared_ptr<Connections> connections_;
  std::vector<Communicator*> communicators_;  // For each group.
  std::vector<std::deque<std::unique_ptr<Request>>> requests_;
  std::unique_ptr<RoundKeeper> rounds_;
  int most_rounds_ = 0;
  // The addresses of the step that is running.
  std::vector<const void*> reads_;
  std::vector<void*> writes_;
  std::unique_ptr<Stopwatch> stopwatch_;  // Only while steps are timed.
  std::vector<StepTiming> timings_;
  bool records_ = false;
  std::string recording_notice_;
  // Last, so that they end before all that they use. The host takes part in each exchange of
  // tokens, so a program that has any is not recorded whole, but has stretches for each entry.
  std::vector<Stretches> stretches_;
  std::function<void()> replay_;
};

}  // namespace partita
