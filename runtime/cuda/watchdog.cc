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

Watchdog::Watchdog(int rank, Seconds timeout, int64_t* mark)
    : rank_(rank),
      timeout_(timeout),
      mark_(mark),
      thread_([this](const std::stop_token& stop) { Watch(stop); }) {}

const Watchdog::Wait* Watchdog::OldestUnpassed() {
  const int64_t mark = std::atomic_ref(*mark_).load();
  while (passed_ < waits_->size() && (*waits_)[passed_].number <= mark) ++passed_;
  return passed_ < waits_->size() ? &(*waits_)[passed_] : nullptr;
}

Watchdog::Token Watchdog::Launching(const std::string& what) {
  const std::scoped_lock lock(mutex_);
  latest_launch_ = what;
  ++turns_;
  return under_way_;
}

int64_t Watchdog::Awaiting(std::string what) {
  const std::scoped_lock lock(mutex_);
  // A graph's list must stay as it is, so later waits get one of their own.
  if (!captured_ && (OldestUnpassed() == nullptr || waits_.use_count() > 1)) {
    waits_ = std::make_shared<std::vector<Wait>>(waits_->begin() + passed_, waits_->end());
    passed_ = 0;
  }
  (captured_ ? captured_ : waits_)->push_back({++numbers_, std::move(what)});
  return numbers_;
}

// NCCL registers a captured collective's buffers together with the node's other ranks.
Watchdog::Waits Watchdog::Capture(const std::function<void()>& work) {
  captured_ = std::make_shared<std::vector<Wait>>();
  const Finally end(nullptr, [this](void*) { captured_ = nullptr; });
  During("capturing the step's traffic", work);
  return captured_;
}

void Watchdog::Replay(const Waits& waits) {
  const std::scoped_lock lock(mutex_);
  std::atomic_ref(*mark_).store(0);
  waits_ = waits;
  passed_ = 0;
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

void Watchdog::Fail(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = why;
}

std::string Watchdog::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::string Watchdog::Obstacle() {
  if (!activity_.empty()) return "while " + activity_;
  if (const Wait* wait = OldestUnpassed()) return "for " + wait->what;
  // The host has not got as far as a wait, so it is blocked in or behind its latest launch.
  return under_way_.use_count() > 1 ? "for " + latest_launch_ : "";
}

void Watchdog::Watch(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  std::tuple<int64_t, int64_t, bool> seen;
  Seconds waited{};  // In ticks, so that a job may be suspended for longer than the time-out.
  const Seconds tick = std::min(timeout_ / 8, kLongestTick);
  while (!stopped.wait_for(lock, stop, tick, [&] { return stop.stop_requested(); })) {
    const auto state = failure_.empty() ? std::tuple(turns_, std::atomic_ref(*mark_).load(), false)
                                        : decltype(seen)(0, 0, true);
    waited = std::exchange(seen, state) == state ? waited + tick : Seconds();
    if (!failure_.empty()) {
      if (waited < std::clamp(timeout_, kLongestTick, kLongestGrace)) continue;
      std::fprintf(stderr, "partita: %s\n", failure_.c_str());
      std::_Exit(1);
    }
    const std::string obstacle = Obstacle();
    if (obstacle.empty()) waited = Seconds();
    if (waited < timeout_) continue;
    failure_ = fmt::format(
        "rank {} waited {:g} seconds {}: look for a rank that has stopped or a broken link, or "
        "raise `timeout`",
        rank_, timeout_.count(), obstacle);
  }
}

}  // namespace partita::cuda
