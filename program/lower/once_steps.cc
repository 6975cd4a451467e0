#include "program/lower/once_steps.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace partita {

void SeparateOnceSteps(Program& program) {
  Segment refresh{Phase::kRefresh};
  std::map<int, int> later_copies;
  for (ScheduleEntry& entry : program.schedule) {
    const Segment& segment = program.segments[entry.segment];
    if (entry.microbatch == 0) {
      std::ranges::copy_if(segment.steps, std::back_inserter(refresh.steps), &Step::once);
      continue;
    }
    const auto [copy, is_new] = later_copies.try_emplace(entry.segment, entry.segment);
    if (is_new && std::ranges::any_of(segment.steps, &Step::once)) {
      Segment later = segment;
      std::erase_if(later.steps, [](const Step& step) { return step.once; });
      copy->second = program.segments.size();
      program.segments.push_back(std::move(later));
    }
    entry.segment = copy->second;
  }
  if (refresh.steps.empty()) return;
  program.refresh = program.segments.size();
  program.segments.push_back(std::move(refresh));
}

}  // namespace partita
