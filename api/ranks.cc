#include "api/ranks.h"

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
  if (is_first() && log_ && !line.empty()) log_(line);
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
