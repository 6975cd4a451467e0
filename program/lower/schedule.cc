#include "program/lower/schedule.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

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

// When each pass would start if a forward pass and each of the two gradients took one unit of time.
class Clock {
 public:
  // `latency` is a message's time.
  Clock(const Plan& plan, const Orders& orders, int latency)
      : plan_(plan), latency_(latency), starts_(3 * plan.chunks() * plan.microbatches, kNone) {
    std::vector<size_t> next(orders.size());
    std::vector<int> now(orders.size());
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t s = 0; s < orders.size(); ++s) {
        for (; next[s] < orders[s].size(); ++next[s]) {
          const Task& task = orders[s][next[s]];
          const int ready = ReadyAt(task);
          if (ready == kNone) break;
          starts_[IndexOf(task)] = std::max(now[s], ready);
          now[s] = EndOf(task);
          moved = true;
        }
      }
    }
    for (size_t s = 0; s < orders.size(); ++s) PARTITA_CHECK(next[s] == orders[s].size());
  }

  int StartOf(const Task& task) const { return starts_[IndexOf(task)]; }
  int EndOf(const Task& task) const {
    if (task.phase == Phase::kForward || plan_.schedule == ScheduleKind::kZeroBubble)
      return StartOf(task) + 1;
    return StartOf(task) + (task.phase == Phase::kBackward ? 2 : 0);
  }

 private:
  size_t IndexOf(const Task& task) const {
    const int pass = task.phase == Phase::kForward ? 0 : task.phase == Phase::kBackward ? 1 : 2;
    return (static_cast<size_t>(task.microbatch) * plan_.chunks() + task.chunk) * 3 + pass;
  }

  int ReadyAt(Task task) const {
    if (task.phase == Phase::kWeightGradient) return 0;
    task.chunk += task.phase == Phase::kForward ? -1 : 1;
    if (task.chunk < 0 || task.chunk == plan_.chunks()) return 0;
    return StartOf(task) == kNone ? kNone : EndOf(task) + latency_;
  }

  const Plan& plan_;
  const int latency_;
  std::vector<int> starts_;
};

bool GoesRound(const Plan& plan) {
  const int stages = plan.devices.stages().size();
  for (int chunk = 0; chunk < plan.chunks(); ++chunk) {
    if (plan.chunk_stages[chunk] != chunk % stages) return false;
  }
  return plan.chunks() % stages == 0;
}

// What a stage does at one time of the clock, in this order.
enum class Turn : uint8_t {
  kExchange,
  // The receiver is in the middle of a pass, so the message must not hold up those that are due.
  kLateExchange,
  kRelease,
  kPass,
};

struct Timed {
  std::pair<int, Turn> when;
  Task task;
};

// A message leaves as its pass ends. Its send is awaited only after its receiver's pass has begun.
void AddMessages(const Plan& plan, const Clock& clock,
                 const std::set<std::tuple<Phase, int, int>>& flows,
                 std::vector<std::vector<Timed>>& stages) {
  std::vector<std::vector<bool>> in_pass(stages.size());
  for (size_t s = 0; s < stages.size(); ++s) {
    for (const Timed& pass : stages[s]) {
      in_pass[s].resize(std::max<size_t>(in_pass[s].size(), clock.EndOf(pass.task) + 1));
      for (int time = pass.when.first + 1; time < clock.EndOf(pass.task); ++time)
        in_pass[s][time] = true;
    }
  }
  for (const auto [pass, from, to] : flows) {
    const bool forward = pass == Phase::kForward;
    const int sender = plan.chunk_stages[from], receiver = plan.chunk_stages[to];
    for (int microbatch = 0; microbatch < plan.microbatches; ++microbatch) {
      const int time = clock.EndOf({pass, from, microbatch});
      const bool late = in_pass[receiver][time];
      const std::pair when(time, late ? Turn::kLateExchange : Turn::kExchange);
      const int exchange = 2 * time + late;
      stages[sender].push_back(
          {when,
           {forward ? Phase::kSendForward : Phase::kSendBackward, from, microbatch, to, exchange}});
      stages[receiver].push_back({when,
                                  {forward ? Phase::kExpectForward : Phase::kExpectBackward, to,
                                   microbatch, from, exchange}});
      stages[sender].push_back(
          {{clock.StartOf({pass, to, microbatch}) + 1, Turn::kRelease},
           {forward ? Phase::kReleaseForward : Phase::kReleaseBackward, from, microbatch, to}});
    }
  }
}

}  // namespace

Orders MakeSchedules(const Plan& plan, const std::vector<Crossing>& crossings, bool training) {
  // Where pins place chunks in another way, each is ordered as if it had a stage of its own, and
  // a stage takes its chunks' passes by the clock.
  const int lanes = GoesRound(plan) ? plan.devices.stages().size() : plan.chunks();
  Orders by_lane;
  for (int lane = 0; lane < lanes; ++lane)
    by_lane.push_back(OrderOfStage(plan, lane, lanes, training));
  // Only interleaved 1F1B has the slack for each message to travel beside a pass. Elsewhere a
  // receive that started early would just hold the GPU's multiprocessors.
  const bool has_slack = training && plan.schedule == ScheduleKind::k1F1B && lanes < plan.chunks();
  const Clock clock(plan, by_lane, has_slack ? 1 : 0);

  std::vector<std::vector<Timed>> stages(plan.devices.stages().size());
  for (int lane = 0; lane < lanes; ++lane) {
    for (const Task& task : by_lane[lane])
      stages[plan.chunk_stages[lane]].push_back({{clock.StartOf(task), Turn::kPass}, task});
  }
  std::set<std::tuple<Phase, int, int>> flows;
  for (const Crossing& crossing : crossings) {
    flows.emplace(Phase::kForward, crossing.from_chunk, crossing.to_chunk);
    if (training && crossing.returns_gradient)
      flows.emplace(Phase::kBackward, crossing.to_chunk, crossing.from_chunk);
  }
  AddMessages(plan, clock, flows, stages);

  Orders schedules;
  for (std::vector<Timed>& stage : stages) {
    // Stable, so that both ends have one exchange's messages in the same order.
    std::ranges::stable_sort(stage, {}, &Timed::when);
    std::vector<Task>& schedule = schedules.emplace_back();
    for (const Timed& timed : stage) schedule.push_back(timed.task);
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

}  // namespace partita
