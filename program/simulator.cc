#include "program/simulator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "program/gpu/prediction.h"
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
  const SegmentPrice::Event* event = nullptr;
  int entry = 0;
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
  Walker(const Program& program, const Cluster& cluster, std::map<Group, GroupState>& groups,
         std::optional<int64_t> most_steps_shown)
      : program_(program),
        cluster_(cluster),
        started_in_group_(program.groups.size()),
        requests_(program.requests) {
    std::vector<bool> watched;
    for (const Group& group : program.groups) {
      groups_.push_back(&groups.at(group));
      watched.push_back(groups_.back()->members > 1);
    }
    prices_ = PriceSegments(program, cluster, watched, most_steps_shown > 0);
    if (most_steps_shown) detailed_ = DetailedEntries(program, *most_steps_shown);
    result_.rank = program.rank;
  }

  bool done() const { return entry_ == std::ssize(program_.schedule); }
  double now() const { return now_; }
  Timeline TakeTimeline() { return std::move(timeline_); }

  // Goes on until it must wait for another rank. True if it got anywhere.
  bool Advance() {
    bool moved = false;
    for (; !done(); ++entry_, event_ = 0) {
      const SegmentPrice& price = prices_[program_.schedule[entry_].segment];
      for (; event_ < price.events.size(); ++event_, moved = true) {
        const SegmentPrice::Event& event = price.events[event_];
        const auto* wait = event.step ? std::get_if<WaitStep>(&event.step->action) : nullptr;
        if (wait != nullptr && requests_[wait->request].front().meeting->missing > 0) return moved;
        for (const auto& [step, start, end, on_wire] : event.marks)
          Show(on_wire ? timeline_.traffic : timeline_.compute,
               {entry_, step, now_ + start, now_ + end});
        now_ += event.compute_seconds + event.traffic_seconds;
        result_.compute_seconds += event.compute_seconds;
        result_.traffic_seconds += event.traffic_seconds;
        if (event.step == nullptr) continue;
        const double before = now_;
        wait != nullptr ? Wait(*event.step) : Start(event);
        Show(timeline_.compute, {entry_, event.step, before, now_});
      }
      if (!detailed_.empty())
        timeline_.segments.push_back({entry_, nullptr, std::exchange(entered_, now_), now_});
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
    const bool has_multiprocessors = cluster_.DeviceOf(program_.rank).tiles_per_wave > 0;
    const int64_t workspace =
        has_multiprocessors ? PredictGpuWorkspaceBytes(program_) : EstimateWorkspaceBytes(program_);
    result_.memory[static_cast<int>(MemoryKind::kTemporary)] += workspace;
    result_.peak_bytes =
        program_.arena_bytes + workspace + cluster_.DeviceOf(program_.rank).reserved_bytes;
    return result_;
  }

 private:
  void Show(std::vector<Timeline::Slice>& track, const Timeline::Slice& slice) const {
    if (!detailed_.empty() && detailed_[slice.entry] && slice.end > slice.start)
      track.push_back(slice);
  }

  // A device that does the copying for its own traffic computes nothing meanwhile.
  void Copy(double seconds) {
    now_ += seconds;
    result_.traffic_seconds += seconds;
  }

  void Start(const SegmentPrice::Event& event) {
    const auto& traffic = std::get<TrafficStep>(event.step->action);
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
    requests_[traffic.request].push_back(
        {meeting, program_.groups[traffic.group].channel != 0, &event, entry_});
    Copy(event.busy_share * event.seconds);
  }

  void Wait(const Step& step) {
    const int request = std::get<WaitStep>(step.action).request;
    const Started started = requests_[request].front();
    requests_[request].pop_front();
    const Meeting& meeting = *started.meeting;
    const SegmentPrice::Event& start = *started.event;
    Show(timeline_.traffic,
         {started.entry, start.step, meeting.begin, meeting.begin + meeting.seconds});
    // A receiver learns only from the sender how long its part takes.
    Copy(start.busy_share * (meeting.seconds - start.seconds));
    double lost = std::max(meeting.begin + meeting.seconds - now_, 0.0);
    if (!started.crosses_stages) {
      lost += OverlapLoss(cluster_, meeting.seconds, lost);
      result_.traffic_seconds += lost;
    } else if (!detailed_.empty() && !detailed_[entry_] && lost > 0) {
      // Even without its steps, an entry shows its part of the bubble.
      timeline_.compute.push_back({entry_, &step, now_, now_ + lost});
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
  int entry_ = 0;
  size_t event_ = 0;
  double now_ = 0;
  double entered_ = 0;
  RankPrediction result_;
  std::vector<bool> detailed_;  // Empty if no timeline is kept.
  Timeline timeline_;
};

std::vector<Walker> Walk(const std::vector<Program>& programs, const Cluster& cluster,
                         std::map<Group, GroupState>& groups,
                         std::optional<int64_t> most_steps_shown) {
  std::vector<int> walked;
  for (const Program& program : programs) walked.push_back(program.rank);
  std::ranges::sort(walked);
  for (const Program& program : programs) {
    for (const Group& group : program.groups) {
      groups[group].members = std::ranges::count_if(
          group.ranks, [&](int rank) { return std::ranges::binary_search(walked, rank); });
    }
  }
  std::vector<Walker> walkers;
  walkers.reserve(programs.size());
  for (const Program& program : programs)
    walkers.emplace_back(program, cluster, groups, most_steps_shown);
  for (bool moved = true; moved;) {
    moved = false;
    for (Walker& walker : walkers) moved |= walker.Advance();
  }
  for (const Walker& walker : walkers) {
    if (!walker.done()) throw std::logic_error("the programs deadlock: " + walker.Position());
  }
  return walkers;
}

}  // namespace

int64_t Prediction::PeakBytes() const {
  return std::ranges::max(ranks, {}, &RankPrediction::peak_bytes).peak_bytes;
}

Prediction Simulate(const std::vector<Program>& programs, const Cluster& cluster) {
  std::map<Group, GroupState> groups;
  std::vector<Walker> walkers = Walk(programs, cluster, groups, std::nullopt);
  Prediction prediction;
  for (const Walker& walker : walkers)
    prediction.step_seconds = std::max(prediction.step_seconds, walker.now());
  for (Walker& walker : walkers) prediction.ranks.push_back(walker.Result(prediction.step_seconds));
  return prediction;
}

std::vector<Timeline> SimulateTimelines(const std::vector<Program>& programs,
                                        const Cluster& cluster, int64_t most_steps) {
  std::map<Group, GroupState> groups;
  std::vector<Timeline> timelines;
  for (Walker& walker : Walk(programs, cluster, groups, most_steps))
    timelines.push_back(walker.TakeTimeline());
  return timelines;
}

}  // namespace partita
