#include "api/calibration/kernel_timing.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "api/data.h"
#include "api/trainer.h"
#include "cost_model/fit/median.h"
#include "program/simulate/step_work.h"
#include "runtime/comm/local_world.h"

namespace partita {
namespace {

constexpr int kTimedSteps = 5;
// Random weights are drawn on the host, which takes longer than any step.
constexpr int64_t kMostWeightBytes = 256 << 20;
constexpr double kMostShareOfMemory = 0.25;
// A device's clock may not tell the shortest kernels from nothing.
constexpr double kLeastSeconds = 1e-8;

// The steps of a program that run on the device, in order, with their median times.
struct Timing {
  std::vector<KernelSample> samples;  // Weights count the calls in a step.
  std::vector<double> totals;         // Of each timed step.
  // What timing adds to each call: on a GPU, the wait for the host to launch it.
  std::optional<double> overhead;
};

double StepSeconds(const std::vector<KernelSample>& samples) {
  double seconds = 0;
  for (const KernelSample& sample : samples) seconds += sample.weight * sample.seconds;
  return seconds;
}

class Timer {
 public:
  Timer(const Ranks& ranks, RunningDevice device) : ranks_(ranks), device_(std::move(device)) {
    device_.cluster.devices = 1;
  }

  bool Fits(const RunOptions& run) const {
    const Job job = LoadJob(run.job);
    const RankPrediction rank = PlanJob(job, run.planning, device_.cluster).prediction.ranks[0];
    return rank.memory[static_cast<int>(MemoryKind::kWeights)] <= kMostWeightBytes &&
           std::reduce(rank.memory.begin(), rank.memory.end()) <=
               kMostShareOfMemory * device_.cluster.device.memory_bytes;
  }

  Timing Time(const RunOptions& run, bool with_overhead) const {
    std::optional<Session> session;
    std::optional<Dataset> data;
    std::optional<Trainer> trainer;
    std::vector<int64_t> rows;
    const auto step = [&] { return trainer->Step(*data, rows, rows).seconds; };
    // Ranks leave each of these together.
    ranks_.Together([&] {
      session.emplace(alone_, run, Purpose(), device_);
      rows = Ascending(session->job().batch);
      data = Dataset::Synthetic(DataFieldsOf(session->job()), rows.size(), run.seed);
      trainer.emplace(*session, Hyperparameters{.learning_rate = {1e-5}}, 1);
      step();
    });
    Timing timing;
    ranks_.Together([&] {
      std::vector<double> untimed(with_overhead ? kTimedSteps : 0);
      std::ranges::generate(untimed, step);
      timing = TimeKernels(session->executor(), step);
      if (!with_overhead) return;
      timing.overhead =
          (StepSeconds(timing.samples) - Median(untimed)) / session->executor().timings().size();
    });
    return timing;
  }

 private:
  Timing TimeKernels(Executor& executor, const std::function<void()>& take_step) const {
    executor.SetTimed(true);
    std::map<const Step*, std::vector<double>> seconds;
    std::vector<double> totals(kTimedSteps);
    for (double& total : totals) {
      take_step();
      for (const StepTiming& timing : executor.timings())
        total += seconds[timing.step].emplace_back(timing.end - timing.start);
    }
    std::vector<KernelSample> samples;
    for (const Segment& segment : executor.program().segments) {
      for (const Step& step : segment.steps) {
        if (!seconds.contains(&step) || std::holds_alternative<TrafficStep>(step.action) ||
            std::holds_alternative<WaitStep>(step.action)) {
          continue;
        }
        const auto [op, dtype, work] = WorkOf(executor.program(), step, device_.cluster.device);
        const std::vector<double>& own = seconds[&step];
        samples.push_back({std::string(op), dtype, work, std::max(Median(own), kLeastSeconds),
                           1.0 * own.size() / kTimedSteps});
      }
    }
    return {samples, totals};
  }

  const Ranks& ranks_;
  RunningDevice device_;
  const std::unique_ptr<World> solo_ = MakeSoloWorld();
  const Ranks alone_{*solo_};
};

void AverageOverRanks(const Ranks& ranks, std::vector<KernelSample>& samples) {
  std::vector<double> seconds;
  for (const KernelSample& sample : samples) seconds.push_back(sample.seconds);
  ranks.everyone()
      .AllReduce(seconds.data(), seconds.size(), DType::kFloat64, Reduction::kSum)
      ->Wait();
  for (size_t i = 0; i < samples.size(); ++i)
    samples[i].seconds = seconds[i] / ranks.world().size();
}

}  // namespace

std::vector<ProbeTiming> TimeProbes(const Ranks& ranks, const RunningDevice& device,
                                    std::span<const Probe> probes, double long_seconds,
                                    double deadline) {
  const Timer timer(ranks, device);
  std::vector<ProbeTiming> timings;
  std::vector<double> overheads;
  std::vector<std::pair<const Probe*, int64_t>> queue;
  for (const Probe& probe : probes) queue.emplace_back(&probe, 1);
  // All probes take their turn before any grows, so that a deadline or a busy moment falls on all.
  for (size_t next = 0; next < queue.size(); ++next) {
    const auto [probe, size] = queue[next];
    const RunOptions run = probe->job(size);
    if (size > 1 && ranks.Largest(SteadySeconds() > deadline || !timer.Fits(run) ? 1 : 0) > 0)
      continue;
    auto [samples, totals, overhead] = timer.Time(run, /*with_overhead=*/size == 1);
    if (overhead) overheads.push_back(*overhead);
    const double own_seconds = StepSeconds(samples);
    AverageOverRanks(ranks, samples);
    const double seconds = StepSeconds(samples);
    ranks.everyone()
        .AllReduce(totals.data(), totals.size(), DType::kFloat64, Reduction::kMax)
        ->Wait();
    timings.push_back({probe->name, size, std::move(samples), seconds, own_seconds / seconds,
                       Median(totals) / seconds});
    constexpr double kFarTooShort = 1.0 / 64;
    if (seconds < long_seconds)
      queue.emplace_back(probe,
                         size * (size < 16 && seconds < kFarTooShort * long_seconds ? 4 : 2));
  }

  double overhead = Median(overheads) / ranks.world().size();
  ranks.everyone().AllReduce(&overhead, 1, DType::kFloat64, Reduction::kSum)->Wait();
  for (ProbeTiming& timing : timings) {
    for (KernelSample& sample : timing.samples)
      sample.seconds = std::max(sample.seconds - overhead, sample.seconds / 4);
    timing.seconds = StepSeconds(timing.samples);
    for (KernelSample& sample : timing.samples) sample.weight *= sample.seconds / timing.seconds;
  }
  return timings;
}

}  // namespace partita
