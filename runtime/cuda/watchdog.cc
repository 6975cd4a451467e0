#include "runtime/cuda/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <tuple>
#include <utility>

namespace partita::cuda {
namespace {

constexpr Watchdog::Seconds kLongestGrace(30);
constexpr Watchdog::Seconds kLongestTick(1);

// Runs a function when it ends, however that is.
using Finally = std::shared_ptr<void>;

}  // namespace

Watchdog::Watchdog(int rank, Seconds timeout)
    : rank_(rank),
      timeout_(timeout),
      thread_([this](const std::stop_token& stop) { Watch(stop); }) {}

const Watchdog::Launch* Watchdog::OldestUnfinished() {
  for (; finished_ < launches_->size(); ++finished_) {
    const Launch& launch = (*launches_)[finished_];
    if (std::atomic_ref(*launch.mark).load() < launch.number) return &launch;
  }
  return nullptr;
}

int64_t Watchdog::Expect(int64_t* mark, std::string what) {
  const std::scoped_lock lock(mutex_);
  // A graph's list must stay as it is, so later launches get one of their own.
  if (!captured_ && (OldestUnfinished() == nullptr || launches_.use_count() > 1)) {
    launches_ =
        std::make_shared<std::vector<Launch>>(launches_->begin() + finished_, launches_->end());
    finished_ = 0;
  }
  (captured_ ? captured_ : launches_)->push_back({mark, ++numbers_, std::move(what)});
  return numbers_;
}

Watchdog::Launches Watchdog::Capture(const std::function<void()>& work) {
  captured_ = std::make_shared<std::vector<Launch>>();
  const Finally end(nullptr, [this](void*) { captured_ = nullptr; });
  work();
  return captured_;
}

void Watchdog::ExpectAgain(const Launches& launches) {
  const std::scoped_lock lock(mutex_);
  for (const Launch& launch : *launches)
    std::atomic_ref(*launch.mark).store(0, std::memory_order_relaxed);
  launches_ = launches;
  finished_ = 0;
  ++turns_;
}

void Watchdog::During(std::string activity, const std::function<void()>& work) {
  const auto set = [this](std::string text) {
    const std::scoped_lock lock(mutex_);
    activity_ = std::move(text);
    ++turns_;
  };
  set(std::move(activity));
  const Finally end(nullptr, [&](void*) { set(""); });
  work();
}

void Watchdog::Forget() {
  const std::scoped_lock lock(mutex_);
  finished_ = launches_->size();
}

void Watchdog::Fail(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = why;
}

std::string Watchdog::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Watchdog::Watch(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  std::tuple<int64_t, int64_t, bool> seen;
  Seconds waited{};  // In ticks, so that a job may be suspended for longer than the time-out.
  const Seconds tick = std::min(timeout_ / 8, kLongestTick);
  while (!stopped.wait_for(lock, stop, tick, [&] { return stop.stop_requested(); })) {
    const Launch* oldest = OldestUnfinished();
    const auto state = failure_.empty() ? std::tuple(turns_, oldest ? oldest->number : 0, false)
                                        : decltype(seen)(0, 0, true);
    waited = std::exchange(seen, state) == state ? waited + tick : Seconds();
    if (!failure_.empty()) {
      if (waited < std::clamp(timeout_, kLongestTick, kLongestGrace)) continue;
      std::fprintf(stderr, "partita: %s\n", failure_.c_str());
      std::_Exit(1);
    }
    if ((oldest == nullptr && activity_.empty()) || waited < timeout_) continue;
    failure_ = fmt::format(
        "rank {} waited {:g} seconds {}: look for a rank that has stopped or a broken link, or "
        "raise --timeout",
        rank_, timeout_.count(), activity_.empty() ? "for " + oldest->what : "while " + activity_);
  }
}

}  // namespace partita::cuda
