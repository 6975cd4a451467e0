#include "api/calibration/kernel_timing.h"

#include <algorithm>
#include <bit>
#include <cmath>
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
constexpr int kSustainedSteps = 60;
// Random weights are drawn on the host, which takes longer than any step.
constexpr int64_t kMostWeightBytes = 256 << 20;
constexpr double kMostShareOfMemory = 0.25;
// A device's clock may not tell the shortest kernels from nothing.
constexpr double kLeastSeconds = 1e-8;

// The steps of a program that run on the device, in order, with their median times.
struct Timing {
  std::vector<KernelSample> samples;  // Weights count the calls in a step.
  std::vector<double> totals;         // Of each timed step.
  // What timing adds to each call.
  std::optional<double> overhead;
  std::optional<double> sustained;  // A GPU's whole step, once it has run for a while.
};

double StepSeconds(const std::vector<KernelSample>& samples) {
  double seconds = 0;
  for (const KernelSample& sample : samples) seconds += sample.weight * sample.seconds;
  return seconds;
}

double SustainedSeconds(const std::function<double()>& take_step, double most_seconds) {
  const double end = SteadySeconds() + most_seconds;
  std::vector<double> seconds = {take_step()};
  while (seconds.size() < kSustainedSteps && SteadySeconds() < end) seconds.push_back(take_step());
  return Median(seconds);
}

// A busy GPU soon meets its power limit and lowers its clock, which slows the products.
void StretchProducts(std::vector<KernelSample>& samples, double step_seconds) {
  double products = 0;
  for (const KernelSample& one : samples)
    products += one.work.products ? one.weight * one.seconds : 0;
  const double factor = std::max(1 + (step_seconds - StepSeconds(samples)) / products, 0.5);
  for (KernelSample& one : samples) one.seconds *= one.work.products ? factor : 1;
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

  Timing Time(const RunOptions& run, bool with_overhead, double long_seconds) const {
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
      if (device_.cluster.device.IsGpu()) {
        session->executor().SetTimed(false);
        timing.sustained = SustainedSeconds(step, kSustainedSteps * long_seconds);
      }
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

struct Turn {
  const Probe* probe = nullptr;
  std::vector<ProbeScale> scales;  // The first that fits is timed.
};

// For a step that should be `shortfall` times as long, the likeliest first.
std::vector<ProbeScale> Larger(ProbeScale scale, double shortfall) {
  constexpr double kFarTooShort = 64;
  if (scale.data > 1) return {};
  std::vector<ProbeScale> scales;
  if (scale.size < 16 && shortfall > kFarTooShort) scales.push_back({4 * scale.size});
  scales.push_back({2 * scale.size});
  for (int64_t data = std::bit_ceil<uint64_t>(std::ceil(shortfall)); data > 1; data /= 2) {
    scales.push_back({scale.size, data});
  }
  return scales;
}

}  // namespace

std::vector<ProbeTiming> TimeProbes(const Ranks& ranks, const RunningDevice& device,
                                    std::span<const Probe> probes, double long_seconds,
                                    double deadline) {
  const Timer timer(ranks, device);
  std::vector<ProbeTiming> timings;
  std::vector<double> overheads;
  std::vector<double> sustained;  // Empty, or one for each timing.
  std::vector<Turn> queue;
  for (const Probe& probe : probes) queue.push_back({&probe, {ProbeScale()}});
  // All probes take their turn before any grows, so that a deadline or a busy moment falls on all.
  for (size_t next = 0; next < queue.size(); ++next) {
    const auto [probe, scales] = queue[next];
    const bool is_first = next < probes.size();
    const auto scale = std::ranges::find_if(scales, [&](ProbeScale one) {
      if (is_first) return true;
      return ranks.Largest(SteadySeconds() > deadline || !timer.Fits(probe->job(one)) ? 1 : 0) == 0;
    });
    if (scale == scales.end()) continue;
    auto [samples, totals, overhead, own_sustained] =
        timer.Time(probe->job(*scale), /*with_overhead=*/is_first, long_seconds);
    if (own_sustained) sustained.push_back(*own_sustained);
    if (overhead) overheads.push_back(*overhead);
    const double own_seconds = StepSeconds(samples);
    AverageOverRanks(ranks, samples);
    const double seconds = StepSeconds(samples);
    ranks.everyone()
        .AllReduce(totals.data(), totals.size(), DType::kFloat64, Reduction::kMax)
        ->Wait();
    timings.push_back({probe->name, *scale, std::move(samples), seconds, own_seconds / seconds,
                       Median(totals) / seconds});
    if (seconds < long_seconds) queue.push_back({probe, Larger(*scale, long_seconds / seconds)});
  }

  double overhead = Median(overheads) / ranks.world().size();
  ranks.everyone().AllReduce(&overhead, 1, DType::kFloat64, Reduction::kSum)->Wait();
  if (!sustained.empty()) {
    ranks.everyone()
        .AllReduce(sustained.data(), sustained.size(), DType::kFloat64, Reduction::kSum)
        ->Wait();
  }
  for (size_t i = 0; i < timings.size(); ++i) {
    ProbeTiming& timing = timings[i];
    for (KernelSample& sample : timing.samples)
      sample.seconds = std::max(sample.seconds - overhead, sample.seconds / 4);
    if (!sustained.empty()) StretchProducts(timing.samples, sustained[i] / ranks.world().size());
    timing.seconds = StepSeconds(timing.samples);
    for (KernelSample& sample : timing.samples) sample.weight *= sample.seconds / timing.seconds;
  }
  return timings;
}

}  // namespace partita
