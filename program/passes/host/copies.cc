#include "program/passes/host/copies.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace partita {
namespace {

// At one place, in this order: what leaves frees memory for what comes, and all is started before
// anything that it does not depend on is awaited.
enum class Turn : uint8_t { kStartLeaving, kAwaitLeaving, kStartComing, kAwaitComing };

struct Insertion {
  std::pair<int, Turn> when;
  Step step;
};

bool IsOpen(const std::vector<Step>& steps, int place) {
  if (place == 0 || place == std::ssize(steps)) return true;
  const auto* traffic = std::get_if<TrafficStep>(&steps[place - 1].action);
  const auto* rounds = std::get_if<RoundsStep>(&steps[place].action);
  const bool in_launch = traffic != nullptr && traffic->with_next;
  const bool ends_rounds = rounds != nullptr && rounds->kind == RoundsStep::Kind::kEnd;
  return !in_launch && !steps[place].in_rounds && !ends_rounds;
}

}  // namespace

void InsertCopies(std::span<const PlacedCopy> copies, Segment& segment, Program& program) {
  if (copies.empty()) return;
  std::vector<Insertion> insertions;
  for (const PlacedCopy& copy : copies) {
    const int request = program.requests++;
    const auto insert = [&](int place, Turn turn, const auto& action) {
      while (!IsOpen(segment.steps, place)) place += copy.to_host ? 1 : -1;
      const BufferId from = copy.to_host ? copy.device : copy.host;
      const BufferId to = copy.to_host ? copy.host : copy.device;
      insertions.push_back({{place, turn}, Step{action, {from}, {to}, copy.op}});
    };
    const int64_t bytes = program.buffers[copy.device].bytes;
    insert(copy.start, copy.to_host ? Turn::kStartLeaving : Turn::kStartComing,
           HostCopyStep{copy.to_host, bytes, copy.host_offset, request});
    insert(copy.wait, copy.to_host ? Turn::kAwaitLeaving : Turn::kAwaitComing, WaitStep{request});
  }
  std::ranges::stable_sort(insertions, {}, &Insertion::when);

  std::vector<Step> old = std::exchange(segment.steps, {});
  segment.steps.reserve(old.size() + insertions.size());
  auto next = insertions.begin();
  for (int place = 0; place <= std::ssize(old); ++place) {
    for (; next != insertions.end() && next->when.first == place; ++next)
      segment.steps.push_back(std::move(next->step));
    if (place < std::ssize(old)) segment.steps.push_back(std::move(old[place]));
  }
}

BufferId AddBuffer(const Buffer& buffer, Program& program) {
  program.buffers.push_back(buffer);
  return program.buffers.size() - 1;
}

void RenameBuffers(const std::map<BufferId, BufferId>& names, Segment& segment) {
  if (names.empty()) return;
  for (Step& step : segment.steps) {
    for (auto* buffers : {&step.reads, &step.writes}) {
      for (BufferId& buffer : *buffers) {
        if (const auto name = names.find(buffer); name != names.end()) buffer = name->second;
      }
    }
  }
}

}  // namespace partita
