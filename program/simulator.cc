#include "program/simulator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <memory>

#include "program/segment_price.h"
#include "program/workspace.h"

namespace partita {
namespace {

// One collective or message, as its members come to it.
struct Meeting {
  const TrafficStep* first = nullptr;
  int missing = 0;
  double begin = 0;
  double seconds = 0;
};

struct GroupState {
  int members = 0;  // Among the ranks that are walked.
  int64_t oldest = 0;
  std::deque<std::shared_ptr<Meeting>> open;
};

struct Started {
  std::shared_ptr<Meeting> meeting;
  bool crosses_stages = false;
};

bool Agree(const TrafficStep& a, const TrafficStep& b) {
  if (a.dtype != b.dtype || a.reduction != b.reduction) return false;
  switch (a.kind) {
    case TrafficKind::kSend: return b.kind == TrafficKind::kReceive && a.sent == b.received;
    case TrafficKind::kReceive: return b.kind == TrafficKind::kSend && a.received == b.sent;
    case TrafficKind::kAllGather: return b.kind == a.kind && a.received == b.received;
    case TrafficKind::kAllToAll: return b.kind == a.kind;
    default: return b.kind == a.kind && a.sent == b.sent;
  }
}

class Walker {
 public:
  Walker(const Program& program, const Cluster& cluster, std::map<Group, GroupState>& groups)
      : program_(program),
        cluster_(cluster),
        started_in_group_(program.groups.size()),
        requests_(program.requests) {
    std::vector<bool> watched;
    for (const Group& group : program.groups) {
      groups_.push_back(&groups.at(group));
      watched.push_back(groups_.back()->members > 1);
    }
    prices_ = PriceSegments(program, cluster, watched);
    result_.rank = program.rank;
  }

  bool done() const { return entry_ == program_.schedule.size(); }
  double now() const { return now_; }

  // Goes on until it must wait for another rank. True if it got anywhere.
  bool Advance() {
    bool moved = false;
    for (; !done(); ++entry_, event_ = 0) {
      const SegmentPrice& price = prices_[program_.schedule[entry_].segment];
      for (; event_ < price.events.size(); ++event_, moved = true) {
        const SegmentPrice::Event& event = price.events[event_];
        if (event.wait != kNone && requests_[event.wait].front().meeting->missing > 0) return moved;
        now_ += event.compute_seconds + event.traffic_seconds;
        result_.compute_seconds += event.compute_seconds;
        result_.traffic_seconds += event.traffic_seconds;
        if (event.start != nullptr) Start(event);
        if (event.wait != kNone) Wait(event.wait);
      }
      for (const auto& [kind, count] : price.traffic_counts) result_.traffic_counts[kind] += count;
    }
    return moved;
  }

  std::string Position() const {
    const auto [segment, microbatch] = program_.schedule[entry_];
    return fmt::format("rank {} waits in the {} segment of chunk {}, micro-batch {}", program_.rank,
                       NameOf(program_.segments[segment].phase), program_.segments[segment].chunk,
                       microbatch);
  }

  RankPrediction Result(double step_seconds) {
    result_.bubble_seconds =
        std::max(step_seconds - result_.compute_seconds - result_.traffic_seconds, 0.0);
    result_.memory = program_.memory;
    const int64_t workspace = EstimateWorkspaceBytes(program_);
    result_.memory[static_cast<int>(MemoryKind::kTemporary)] += workspace;
    result_.peak_bytes =
        program_.arena_bytes + workspace + cluster_.DeviceOf(program_.rank).reserved_bytes;
    return result_;
  }

 private:
  void Start(const SegmentPrice::Event& event) {
    const TrafficStep& traffic = *event.start;
    GroupState& group = *groups_[traffic.group];
    const size_t place = started_in_group_[traffic.group]++ - group.oldest;
    if (place == group.open.size())
      group.open.push_back(std::make_shared<Meeting>(&traffic, group.members));
    const std::shared_ptr<Meeting> meeting = group.open[place];
    if (meeting->first != &traffic && !Agree(*meeting->first, traffic)) {
      throw std::logic_error(
          fmt::format("ranks {} disagree: one starts {} of {} bytes, another {} of {}",
                      program_.groups[traffic.group].ranks, NameOf(traffic.kind), traffic.Bytes(),
                      NameOf(meeting->first->kind), meeting->first->Bytes()));
    }
    double& busy = busy_until_[static_cast<int>(event.wire)];
    const double begin = traffic.kind == TrafficKind::kReceive ? now_ : std::max(busy, now_);
    if (traffic.kind != TrafficKind::kReceive) busy = begin + event.seconds;
    meeting->begin = std::max(meeting->begin, begin);
    meeting->seconds = std::max(meeting->seconds, event.seconds);
    if (--meeting->missing == 0) {
      group.open.pop_front();
      ++group.oldest;
    }
    requests_[traffic.request].push_back({meeting, program_.groups[traffic.group].channel != 0});
  }

  void Wait(int request) {
    const Started started = requests_[request].front();
    requests_[request].pop_front();
    const Meeting& meeting = *started.meeting;
    double lost = std::max(meeting.begin + meeting.seconds - now_, 0.0);
    if (!started.crosses_stages) {
      lost += OverlapLoss(cluster_, meeting.seconds, lost);
      result_.traffic_seconds += lost;
    }
    now_ += lost;
  }

  const Program& program_;
  const Cluster& cluster_;
  std::vector<GroupState*> groups_;
  std::vector<SegmentPrice> prices_;
  std::vector<int64_t> started_in_group_;
  std::vector<std::list<Started>> requests_;
  std::array<double, static_cast<int>(Wire::kCount)> busy_until_{};
  size_t entry_ = 0;
  size_t event_ = 0;
  double now_ = 0;
  RankPrediction result_;
};

}  // namespace

int64_t Prediction::PeakBytes() const {
  return std::ranges::max(ranks, {}, &RankPrediction::peak_bytes).peak_bytes;
}

Prediction Simulate(const std::vector<Program>& programs, const Cluster& cluster) {
  std::vector<int> walked;
  for (const Program& program : programs) walked.push_back(program.rank);
  std::ranges::sort(walked);
  std::map<Group, GroupState> groups;
  for (const Program& program : programs) {
    for (const Group& group : program.groups) {
      groups[group].members = std::ranges::count_if(
          group.ranks, [&](int rank) { return std::ranges::binary_search(walked, rank); });
    }
  }
  std::vector<Walker> walkers;
  walkers.reserve(programs.size());
  for (const Program& program : programs) walkers.emplace_back(program, cluster, groups);
  for (bool moved = true; moved;) {
    moved = false;
    for (Walker& walker : walkers) moved |= walker.Advance();
  }

  Prediction prediction;
  for (const Walker& walker : walkers) {
    if (!walker.done()) throw std::logic_error("the programs deadlock: " + walker.Position());
    prediction.step_seconds = std::max(prediction.step_seconds, walker.now());
  }
  for (Walker& walker : walkers) prediction.ranks.push_back(walker.Result(prediction.step_seconds));
  return prediction;
}

}  // namespace partita
