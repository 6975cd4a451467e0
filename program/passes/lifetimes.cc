#include "program/passes/lifetimes.h"

namespace partita {

std::vector<Lifetime> FindLifetimes(const Program& program) {
  std::vector<Lifetime> lifetimes(program.buffers.size());
  int time = 0;
  for (int s = 0; s < std::ssize(program.segments); ++s) {
    const int whole = s - program.segments[s].piece;
    for (const Step& step : program.segments[s].steps) {
      const auto* traffic = std::get_if<TrafficStep>(&step.action);
      for (const auto* buffers : {&step.reads, &step.writes}) {
        for (const BufferId buffer : *buffers) {
          Lifetime& life = lifetimes[buffer];
          if (!life.used()) life.first = time;
          life.last = time;
          if (life.segments.empty() || life.segments.back() != whole)
            life.segments.push_back(whole);
          life.once &= step.once;
          life.is_sent |= traffic != nullptr && traffic->kind == TrafficKind::kSend;
        }
      }
      ++time;
    }
  }
  return lifetimes;
}

}  // namespace partita
