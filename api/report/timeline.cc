#include <algorithm>
#include <array>
#include <cmath>

#include "api/report/sections.h"
#include "program/simulate/simulator.h"

namespace partita::report {
namespace {

// Over all stages, which keeps the timeline to about a megabyte.
constexpr int64_t kMostSpans = 30'000;
constexpr int64_t kMostStretches = 4'000;

// In the order of ACTIVITIES in page/timeline.js.
enum class Activity : uint8_t { kForward, kBackward, kWeightGradient, kMessages, kUpdate, kCount };

Activity ActivityOf(Phase phase) {
  switch (phase) {
    case Phase::kForward: return Activity::kForward;
    case Phase::kBackward: return Activity::kBackward;
    case Phase::kWeightGradient: return Activity::kWeightGradient;
    case Phase::kBegin:
    case Phase::kUpdate: return Activity::kUpdate;
    default: return Activity::kMessages;
  }
}

// A time in which a stage works without waiting for another.
struct BusySpan {
  int64_t start = 0;  // In nanoseconds, as is `end`.
  int64_t end = 0;
  Activity activity = Activity::kForward;
  int chunk = 0;
  int microbatch = 0;
};

// `timeline` has no steps but its waits for other stages.
std::vector<BusySpan> SpansOf(const Program& program, const Timeline& timeline) {
  std::vector<BusySpan> spans;
  auto wait = timeline.compute.begin();
  for (const Timeline::Slice& slice : timeline.segments) {
    const ScheduleEntry& entry = program.schedule[slice.entry];
    const Segment& segment = program.segments[entry.segment];
    const auto add = [&](double start, double end) {
      const BusySpan span{std::llround(start * 1e9), std::llround(end * 1e9),
                          ActivityOf(segment.phase), segment.chunk, entry.microbatch};
      if (span.end > span.start) spans.push_back(span);
    };
    double start = slice.start;
    for (; wait != timeline.compute.end() && wait->entry == slice.entry; ++wait) {
      add(start, wait->start);
      start = wait->end;
    }
    add(start, slice.end);
  }
  return spans;
}

// The warm-up and the drain keep their spans. What lies between, if it is too much, is merged into
// stretches that give only the time of each activity.
Data LaneOf(const std::vector<BusySpan>& spans, int64_t most_spans, int64_t most_stretches) {
  const int64_t count = std::ssize(spans);
  const int64_t merged_from = count > most_spans ? most_spans / 2 : count;
  const int64_t merged_to = std::max(merged_from, count - most_spans / 2);
  Data kept = Data::array();
  for (int64_t i = 0; i < count; ++i) {
    const auto& [start, end, activity, chunk, microbatch] = spans[i];
    if (i < merged_from || i >= merged_to)
      kept.push_back({start, end, activity, chunk, microbatch});
  }
  Data stretches = Data::array();
  const int64_t length = (merged_to - merged_from) / most_stretches + 1;
  for (int64_t first = merged_from; first < merged_to; first += length) {
    const int64_t last = std::min(first + length, merged_to);
    std::array<int64_t, static_cast<int>(Activity::kCount)> busy{};
    for (int64_t i = first; i < last; ++i)
      busy[static_cast<int>(spans[i].activity)] += spans[i].end - spans[i].start;
    stretches.push_back({spans[first].start, spans[last - 1].end, busy});
  }
  return {{"spans", std::move(kept)}, {"stretches", std::move(stretches)}};
}

}  // namespace

Data TimelineData(const std::vector<Program>& programs, const Cluster& cluster) {
  const std::vector<Timeline> timelines = SimulateTimelines(programs, cluster, /*most_steps=*/0);
  const int64_t stages = std::ssize(programs);
  Data lanes = Data::array();
  for (int s = 0; s < stages; ++s) {
    lanes.push_back(LaneOf(SpansOf(programs[s], timelines[s]), kMostSpans / stages,
                           std::max<int64_t>(kMostStretches / stages, 100)));
  }
  return lanes;
}

}  // namespace partita::report
