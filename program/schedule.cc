#include "program/schedule.h"

#include <algorithm>
#include <map>

#include "graph/arithmetic.h"

namespace partita {
namespace {

using Orders = std::vector<std::vector<Task>>;

// The forward passes that a stage runs before its first backward one.
int WarmUp(int stage, int stages, int rounds) {
  const int later = stages - stage - 1;
  return rounds == 1 ? later : 2 * later + (rounds - 1) * stages;
}

// One stage's passes, where chunk c is on stage c % stages. With several rounds, micro-batches go
// in groups of `stages`, as in Megatron-LM; a short last group is padded, and the padding dropped.
std::vector<Task> OrderOfStage(const Plan& plan, int stage, int stages, bool training) {
  const int rounds = plan.chunks() / stages;
  const int passes = rounds * RoundUp(plan.microbatches, stages);
  std::vector<Task> order;
  const auto add = [&](Phase phase, int pass) {
    if (pass < 0 || pass >= passes) return;
    const int round = pass / stages % rounds;
    const int chunk = (phase == Phase::kForward ? round : rounds - 1 - round) * stages + stage;
    const int microbatch = pass / (stages * rounds) * stages + pass % stages;
    if (microbatch < plan.microbatches) order.push_back({phase, chunk, microbatch});
  };
  const bool forward_first = !training || (plan.schedule == ScheduleKind::kGPipe && stages > 1);
  const int lead = forward_first ? passes : WarmUp(stage, stages, rounds);
  // Later stages put their weight gradients off for longer, and fill the final bubble with them.
  const int lag = plan.schedule == ScheduleKind::kZeroBubble ? stage : 0;
  for (int pass = 0; pass < passes + lead + lag; ++pass) {
    add(Phase::kForward, pass);
    if (!training) continue;
    add(Phase::kBackward, pass - lead);
    add(Phase::kWeightGradient, pass - lead - lag);
  }
  return order;
}

// When each pass would start if all took one unit of time.
class Clock {
 public:
  Clock(const Plan& plan, const Orders& orders)
      : plan_(plan), starts_(3 * plan.chunks() * plan.microbatches, kNone) {
    std::vector<size_t> next(orders.size());
    std::vector<int> now(orders.size());
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t s = 0; s < orders.size(); ++s) {
        for (; next[s] < orders[s].size(); ++next[s]) {
          const Task& task = orders[s][next[s]];
          const int ready = ReadyAt(task);
          if (ready == kNone) break;
          now[s] = (starts_[IndexOf(task)] = std::max(now[s], ready)) + 1;
          moved = true;
        }
      }
    }
    for (size_t s = 0; s < orders.size(); ++s) PARTITA_CHECK(next[s] == orders[s].size());
  }

  int StartOf(const Task& task) const { return starts_[IndexOf(task)]; }

 private:
  size_t IndexOf(const Task& task) const {
    const int pass = task.phase == Phase::kForward ? 0 : task.phase == Phase::kBackward ? 1 : 2;
    return (static_cast<size_t>(task.microbatch) * plan_.chunks() + task.chunk) * 3 + pass;
  }

  int ReadyAt(Task task) const {
    if (task.phase == Phase::kWeightGradient) return 0;
    task.chunk += task.phase == Phase::kForward ? -1 : 1;
    if (task.chunk < 0 || task.chunk == plan_.chunks()) return 0;
    return StartOf(task) == kNone ? kNone : StartOf(task) + 1;
  }

  const Plan& plan_;
  std::vector<int> starts_;
};

bool GoesRound(const Plan& plan) {
  const int stages = plan.devices.stages().size();
  for (int chunk = 0; chunk < plan.chunks(); ++chunk) {
    if (plan.chunk_stages[chunk] != chunk % stages) return false;
  }
  return plan.chunks() % stages == 0;
}

}  // namespace

Orders MakeSchedules(const Plan& plan, const std::vector<Crossing>& crossings, bool training) {
  // Where pins place chunks in another way, each is ordered as if it had a stage of its own, and
  // a stage takes its chunks' passes by the clock.
  const int lanes = GoesRound(plan) ? plan.devices.stages().size() : plan.chunks();
  Orders by_lane;
  for (int lane = 0; lane < lanes; ++lane)
    by_lane.push_back(OrderOfStage(plan, lane, lanes, training));
  const Clock clock(plan, by_lane);
  Orders passes(plan.devices.stages().size());
  for (int lane = 0; lane < lanes; ++lane) {
    std::vector<Task>& order = passes[plan.chunk_stages[lane]];
    const auto middle = order.insert(order.end(), by_lane[lane].begin(), by_lane[lane].end());
    std::ranges::inplace_merge(order, middle, {},
                               [&](const Task& task) { return clock.StartOf(task); });
  }

  // The farthest chunks that each one sends to.
  std::vector<int> ahead = RankRange(plan.chunks());
  std::vector<int> behind = ahead;
  for (const Crossing& crossing : crossings) {
    ahead[crossing.from_chunk] = std::max(ahead[crossing.from_chunk], crossing.to_chunk);
    behind[crossing.to_chunk] = std::min(behind[crossing.to_chunk], crossing.from_chunk);
  }

  Orders schedules;
  for (const std::vector<Task>& order : passes) {
    std::vector<Task>& schedule = schedules.emplace_back();
    // Receives are posted one pass early, so that they arrive beside it.
    const auto expect = [&](size_t i) {
      if (i >= order.size() || order[i].phase == Phase::kWeightGradient) return;
      schedule.push_back(order[i]);
      schedule.back().phase =
          order[i].phase == Phase::kForward ? Phase::kExpectForward : Phase::kExpectBackward;
    };
    // A send is awaited only after its receiver's pass, when it has long arrived.
    std::multimap<int, Task> releases;
    expect(0);
    for (size_t i = 0; i < order.size(); ++i) {
      const Task& task = order[i];
      while (!releases.empty() && releases.begin()->first < clock.StartOf(task)) {
        schedule.push_back(releases.extract(releases.begin()).mapped());
      }
      expect(i + 1);
      schedule.push_back(task);
      if (task.phase == Phase::kWeightGradient) continue;
      const bool forward = task.phase == Phase::kForward;
      releases.emplace(
          clock.StartOf({task.phase, (forward ? ahead : behind)[task.chunk], task.microbatch}),
          Task{forward ? Phase::kReleaseForward : Phase::kReleaseBackward, task.chunk,
               task.microbatch});
    }
    for (const auto& [time, release] : releases) schedule.push_back(release);
  }
  return schedules;
}

double MicrobatchesInFlight(ScheduleKind kind, int stage, int stages, int rounds,
                            int microbatches) {
  if (stages == 1) return 1;
  if (kind == ScheduleKind::kGPipe) return microbatches;
  const int lag = kind == ScheduleKind::kZeroBubble ? stage : 0;
  return std::min<double>(microbatches, (WarmUp(stage, stages, rounds) + 1.0 + lag) / rounds);
}

double BubbleMicrobatches(ScheduleKind kind, int stages, int rounds) {
  return (stages - 1.0) / rounds / (kind == ScheduleKind::kZeroBubble ? 3 : 1);
}

}  // namespace partita
