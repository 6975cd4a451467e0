#include "runtime/cuda/stopwatch.h"

#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {
namespace {

constexpr std::chrono::milliseconds kHeadStart(3);

class EventStopwatch final : public Stopwatch {
 public:
  explicit EventStopwatch(const Device& device) : device_(device) {}

  void Mark() override {
    cudaStream_t stream = device_.Use();
    if (marks_ == events_.size()) events_.push_back(MakeEvent(/*timed=*/true));
    if (marks_ == 0)
      Check(cudaLaunchHostFunc(stream, HoldBack, new Origin(origin_)), "starting to time");
    Check(cudaEventRecord(events_[marks_++].get(), stream), "recording an event");
  }

  std::vector<double> Read() override {
    device_.Drain(device_.Use());
    std::vector<double> seconds(std::exchange(marks_, 0), *origin_);
    // From neighbour to neighbour, as a float would round a long span.
    for (size_t i = 1; i < seconds.size(); ++i) {
      float milliseconds = 0;
      Check(cudaEventElapsedTime(&milliseconds, events_[i - 1].get(), events_[i].get()),
            "reading an event");
      seconds[i] = seconds[i - 1] + milliseconds * 1e-3;
    }
    return seconds;
  }

 private:
  using Origin = std::shared_ptr<double>;  // After an error, the stream may outlast the stopwatch.

  // The host launches short kernels more slowly than the GPU runs them, so it gets a head start.
  // The end of that ties the GPU's clock to the host's.
  static void HoldBack(void* argument) {
    const std::unique_ptr<Origin> origin(static_cast<Origin*>(argument));
    std::this_thread::sleep_for(kHeadStart);
    **origin = SteadySeconds();
  }

  const Device& device_;
  std::vector<Event> events_;
  size_t marks_ = 0;
  Origin origin_ = std::make_shared<double>();
};

}  // namespace

std::unique_ptr<Stopwatch> MakeEventStopwatch(const Device& device) {
  return std::make_unique<EventStopwatch>(device);
}

}  // namespace partita::cuda
