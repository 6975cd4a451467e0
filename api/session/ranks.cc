#include "api/ranks.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <utility>

#include "planner/planner.h"

namespace partita {

int ExitStatusOf(const std::exception& error) {
  if (const auto* shared = dynamic_cast<const SharedError*>(&error)) return shared->status();
  if (dynamic_cast<const InputError*>(&error) != nullptr) return 2;
  return dynamic_cast<const NoPlanFits*>(&error) != nullptr ? 3 : 1;
}

Ranks::Ranks(World& world, Log log)
    : world_(world), log_(std::move(log)), everyone_(world.Group(RankRange(world.size()))) {}

void Ranks::Say(const std::string& line) const {
  const std::scoped_lock lock(log_mutex_);
  if (is_first() && log_ && !line.empty()) log_(line);
}

Ranks::Activity Ranks::Doing(std::string work) const {
  if (!is_first() || !log_) return {};
  return Activity([this, work = std::move(work)](const std::stop_token& stop) {
    constexpr int kLeastSeconds = 5;
    constexpr int kMostSeconds = 60;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any ended;
    for (int seconds = 0;;) {
      const int pause = std::clamp(seconds, kLeastSeconds, kMostSeconds);
      if (ended.wait_for(lock, stop, std::chrono::seconds(pause),
                         [&] { return stop.stop_requested(); }))
        return;
      Say(fmt::format("{}: {} s so far", work, seconds += pause));
    }
  });
}

void Ranks::Together(const std::function<void()>& work) const {
  std::string failure;  // The status as a digit, then the message.
  try {
    work();
  } catch (const std::exception& error) {
    failure = fmt::format("{}{}", ExitStatusOf(error), error.what());
  }
  if (Largest(failure.size()) == 0) return;
  for (const std::string& other : world_.Exchange(failure)) {
    if (!other.empty()) throw SharedError(other[0] - '0', other.substr(1));
  }
}

std::string Ranks::OnFirst(const std::function<std::string()>& work) const {
  std::string result;
  Together([&] {
    if (is_first()) result = work();
  });
  return world_.Exchange(result)[0];
}

int64_t Ranks::Largest(int64_t value) const {
  everyone_->AllReduce(&value, 1, DType::kInt64, Reduction::kMax)->Wait();
  return value;
}

}  // namespace partita
