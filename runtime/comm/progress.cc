#include "runtime/comm/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <utility>

#include "runtime/comm/prompt_thread.h"

namespace partita {

class Progress::Handle final : public Request {
 public:
  Handle(std::shared_ptr<Progress> progress, Operation operation)
      : progress_(std::move(progress)), running_{std::move(operation)} {
    const std::scoped_lock lock(progress_->mutex_);
    progress_->ThrowIfGivenUp();
    progress_->unfinished_.push_back(&running_);
  }

  ~Handle() override {
    const std::scoped_lock lock(progress_->mutex_);
    if (running_.done) return;
    if (std::uncaught_exceptions() > 0) {
      progress_->GiveUp();
      return;
    }
    try {
      progress_->Wait(running_);
    } catch (const std::exception&) {
      progress_->GiveUp();
    }
  }

  void Wait() override {
    const std::scoped_lock lock(progress_->mutex_);
    progress_->Wait(running_);
  }

 private:
  std::shared_ptr<Progress> progress_;
  Running running_;
};

Progress::Progress(std::unique_ptr<Transport> transport, std::chrono::duration<double> timeout,
                   bool in_background)
    : transport_(std::move(transport)), timeout_(timeout) {
  if (in_background)
    mover_ = std::jthread([this](const std::stop_token& stop) { MoveInBackground(stop); });
}

std::unique_ptr<Request> Progress::Start(Operation operation) {
  auto handle = std::make_unique<Handle>(shared_from_this(), std::move(operation));
  Poll();
  started_.notify_one();
  return handle;
}

void Progress::Poll() {
  const std::scoped_lock lock(mutex_);
  Advance();
}

void Progress::EndOthers(int status) {
  const std::scoped_lock lock(mutex_);
  transport_->EndOthers(status);
}

void Progress::MoveInBackground(const std::stop_token& stop) {
  // A socket buffer of 4 MB outlasts the first at 100 Gbit/s. Each look interrupts a kernel, so
  // they grow rarer while nothing moves, as when a receive is posted long before its message.
  constexpr std::chrono::microseconds kLeastInterval(250);
  constexpr std::chrono::microseconds kMostInterval(2000);
  std::chrono::microseconds interval = kLeastInterval;
  AskForPromptWakeUps();
  std::unique_lock lock(mutex_);
  while (started_.wait(lock, stop, [&] { return !unfinished_.empty(); }) &&
         !stop.stop_requested()) {
    try {
      interval = Advance() ? kLeastInterval : std::min(2 * interval, kMostInterval);
    } catch (const std::exception&) {
      background_error_ = std::current_exception();
      GiveUp();
    }
    lock.unlock();
    std::this_thread::sleep_for(interval);
    lock.lock();
  }
}

bool Progress::IsQueued(const Running& running) const {
  if (running.started || running.operation.queue == nullptr) return false;
  for (const Running* earlier : unfinished_) {
    if (earlier == &running) break;
    if (earlier->operation.queue == running.operation.queue) return true;
  }
  return false;
}

bool Progress::Advance() {
  bool moved = false;
  for (auto next = unfinished_.begin(); next != unfinished_.end();) {
    Running& running = **next;
    if (!IsQueued(running)) {
      running.started = true;
      while (!running.done && (running.transfers.empty() || running.transfers.front()->Done())) {
        if (!running.transfers.empty()) {
          running.transfers.pop_front();
        } else {
          running.done = !running.operation.next_round(running.transfers);
        }
        moved = true;
      }
    }
    next = running.done ? unfinished_.erase(next) : std::next(next);
  }
  return moved;
}

void Progress::Wait(const Running& running) {
  using Clock = std::chrono::steady_clock;
  // The first rank that still runs reports and ends the job, so that there is one message.
  const auto deference = std::min(transport_->place().rank, 2) *
                         std::min<std::chrono::duration<double>>(timeout_, std::chrono::seconds(5));
  // A longer gap between two looks is time for which this very rank was suspended.
  constexpr std::chrono::duration<double> kLongestGap(0.25);
  std::chrono::duration<double> waited{};
  auto last_look = Clock::now();
  while (!running.done) {
    ThrowIfGivenUp();
    const bool moved = Advance();
    const auto now = Clock::now();
    const std::chrono::duration<double> gap = now - std::exchange(last_look, now);
    waited = moved ? waited.zero() : waited + std::min(gap, kLongestGap);
    if (moved) continue;
    if (waited > timeout_ + deference) {
      throw std::runtime_error(fmt::format(
          "rank {} waited {:g} seconds for {}: look for a rank that has stopped or a broken link, "
          "or raise `timeout`",
          transport_->place().rank, timeout_.count(), running.operation.describe()));
    }
    if (!transport_->Idle(waited)) {
      throw std::runtime_error(fmt::format("deadlock: rank {} waits for {}, and no rank can go on",
                                           transport_->place().rank, running.operation.describe()));
    }
  }
}

void Progress::GiveUp() {
  given_up_ = true;
  for (Running* running : unfinished_) running->transfers.clear();
  unfinished_.clear();
}

void Progress::ThrowIfGivenUp() const {
  if (background_error_) std::rethrow_exception(background_error_);
  if (given_up_) throw std::runtime_error("this rank gave up its traffic after an earlier error");
}

}  // namespace partita
