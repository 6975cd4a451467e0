#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace partita::cuda {

// Bounds a rank's waits for NCCL, from a thread of its own that makes no call to CUDA, since the
// rank's own may be blocked in one: while it connects, or behind a full launch queue.
//
// After a failure the rank has a little time to throw and to abort its communicators. If the
// watchdog still lives after that, it prints the reason and ends the process with status 1.
class Watchdog {
 public:
  using Seconds = std::chrono::duration<double>;
  struct Wait {
    int64_t number = 0;
    std::string what;
  };
  using Waits = std::shared_ptr<std::vector<Wait>>;
  // A launch is under way for as long as this lives.
  using Token = std::shared_ptr<const void>;

  // `mark` is in host memory. The GPU writes there the number of each wait that it has passed.
  Watchdog(int rank, Seconds timeout, int64_t* mark);

  int64_t* mark() const { return mark_; }

  // Call it before the launch is made.
  [[nodiscard]] Token Launching(const std::string& what);
  // The kernels' stream is about to wait for a launch. Returns the wait's number.
  int64_t Awaiting(std::string what);
  // The waits of `work`, which are captured and do not run yet.
  Waits Capture(const std::function<void()>& work);
  // They are about to run, and all earlier ones have been passed.
  void Replay(const Waits& waits);
  // Work that blocks the host until other ranks come, such as "connecting ranks 0 to 7".
  void During(std::string activity, const std::function<void()>& work);

  // Only the first reason is kept.
  void Fail(const std::string& why);
  std::string failure() const;

 private:
  void Watch(const std::stop_token& stop);
  const Wait* OldestUnpassed();
  // Such as "for an all-reduce of ...". Empty if the rank waits for nothing.
  std::string Obstacle();

  const int rank_;
  const Seconds timeout_;
  int64_t* const mark_;
  const Token under_way_ = std::make_shared<int>();
  mutable std::mutex mutex_;
  Waits waits_ = std::make_shared<std::vector<Wait>>();
  size_t passed_ = 0;
  Waits captured_;  // Only inside Capture.
  int64_t numbers_ = 0;
  int64_t turns_ = 0;  // Counts launches, replays and activities, each of which is progress.
  std::string latest_launch_;
  std::string activity_;
  std::string failure_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace partita::cuda
