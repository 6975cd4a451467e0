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
  struct Launch {
    int64_t* mark = nullptr;  // In host memory. The GPU writes `number` there when it has ended.
    int64_t number = 0;
    std::string what;
  };
  using Launches = std::shared_ptr<std::vector<Launch>>;

  Watchdog(int rank, Seconds timeout);

  // Call it before the launch is made. Returns its number.
  int64_t Expect(int64_t* mark, std::string what);
  // The launches of `work`, which are captured and do not run yet.
  Launches Capture(const std::function<void()>& work);
  // They are about to run, and all earlier ones have ended.
  void ExpectAgain(const Launches& launches);
  // Work that blocks the host until other ranks come, such as "connecting ranks 0 to 7".
  void During(std::string activity, const std::function<void()>& work);

  // Before the marks are freed.
  void Forget();

  // Only the first reason is kept.
  void Fail(const std::string& why);
  std::string failure() const;

 private:
  void Watch(const std::stop_token& stop);
  const Launch* OldestUnfinished();

  const int rank_;
  const Seconds timeout_;
  mutable std::mutex mutex_;
  Launches launches_ = std::make_shared<std::vector<Launch>>();
  size_t finished_ = 0;
  Launches captured_;  // Only inside Capture.
  int64_t numbers_ = 0;
  int64_t turns_ = 0;  // Counts replays and activities, each of which is progress.
  std::string activity_;
  std::string failure_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace partita::cuda
