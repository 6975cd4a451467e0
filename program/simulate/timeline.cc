#include "program/simulate/timeline.h"

namespace partita {

std::vector<bool> DetailedEntries(const Program& program, int64_t most_steps) {
  std::vector<bool> detailed(program.schedule.size());
  std::vector<bool> shown(program.segments.size());
  for (const bool repeats : {false, true}) {
    for (size_t entry = 0; entry < detailed.size(); ++entry) {
      const int segment = program.schedule[entry].segment;
      const int64_t steps = std::ssize(program.segments[segment].steps);
      if (detailed[entry] || (shown[segment] && !repeats) || steps > most_steps) continue;
      detailed[entry] = true;
      shown[segment] = true;
      most_steps -= steps;
    }
  }
  return detailed;
}

}  // namespace partita
