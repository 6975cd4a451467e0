#include "tests/runtime/cuda/step_checks.h"

#include <gtest/gtest.h>

#include "cost_model/device_manager.h"
#include "program/group_uses.h"
#include "program/lower/program_builder.h"
#include "program/passes/arena.h"
#include "runtime/executor.h"
#include "tests/program/one_segment.h"

namespace partita {
namespace {

constexpr DType kType = DType::kFloat64;

constexpr int kTimedStep = 3;
// So no product runs in the timed step, where a simulated one would move the clock on.
constexpr int kFirstRow = kTimedStep;

// Ones in as many places as `step` is past kFirstRow, and then zeros, from a product on that many
// rows. In a graph that is a switch, with bodies that have never run.
ProgramBuilder::Flat LeadingOnes(ProgramBuilder& builder, ProgramBuilder::Flat step) {
  const auto filled = [&](double value) {
    const BufferId buffer = builder.NewBuffer(kTotalCount * sizeof(float));
    builder.Fill({buffer, DType::kFloat32}, value);
    return buffer;
  };
  RowLimit limit{.first_row = kFirstRow};
  for (int rows = 1; rows <= kTotalCount; ++rows) {
    const TensorType column{DType::kFloat32, {rows, 1}};
    const OpTypes types{{{"equation", "mk,kn->mn"}}, {column, {column.dtype, {1, 1}}}, {column}};
    limit.calls.push_back(std::make_shared<const Call>(WholeCall("MatMul", types)));
  }
  const BufferId ones = filled(1), result = filled(0);
  builder.LimitedKernel(limit, {ones, ones, builder.CastTo(step, DType::kInt64)}, {result});
  return {builder.CastTo({result, DType::kFloat32}, kType), kType};
}

// totals = the sum over ranks of a * b + settings + LeadingOnes, where a and b are loaded.
Program MakeProgram(const World& world, StepExtra extra) {
  ProgramBuilder builder = StartOneSegment(world.rank());
  Program& program = builder.program();
  const Shard whole = Shard::Whole({kTotalCount});
  const ProgramBuilder::Flat totals = {program.totals, kType};
  const ProgramBuilder::Flat a = {builder.Load(0, kType, whole), kType};
  const ProgramBuilder::Flat b = {builder.Load(1, kType, whole), kType};
  const ProgramBuilder::Flat ones = LeadingOnes(builder, a);
  builder.FlatKernel("Mul", {}, {a, b}, {a});
  builder.FlatKernel("Add", {}, {a, ones}, {a});
  builder.Copy({{kTotalCount}, 0, {1}, 0, {1}}, kType, program.settings, program.totals);
  builder.FlatKernel("Add", {}, {totals, a}, {totals});
  const int last = world.size() - 1;
  if (last > 0) {
    builder.Wait(builder.Start({.dtype = kType, .sent = {kTotalCount}, .received = {kTotalCount}},
                               RankRange(world.size()), program.totals, program.totals));
  }
  if (extra == StepExtra::kStore && world.rank() == last)
    builder.Store({0, false, kType, whole}, a.buffer);
  if (extra == StepExtra::kMessage && (world.rank() == 0 || world.rank() == last)) {
    TrafficStep message{.dtype = kType,
                        .sent = {kTotalCount},
                        .received = {kTotalCount},
                        .peer = last - world.rank()};
    std::vector<int> requests;
    builder.Launch([&] {
      message.kind = TrafficKind::kSend;
      requests.push_back(builder.Start(message, RankRange(world.size()), a.buffer, kNone));
      message.kind = TrafficKind::kReceive;
      requests.push_back(builder.Start(message, RankRange(world.size()), kNone, b.buffer));
    });
    for (const int request : requests) builder.Wait(request);
  }
  LayOutArena(program);
  return program;
}

void ExpectTimedSince(const Executor& executor, double start) {
  constexpr double kClockSlack = 1e-3;  // The device's clock is tied to the host's only so well.
  const std::vector<Step>& steps = executor.program().segments[0].steps;
  ASSERT_EQ(executor.timings().size(), steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    const StepTiming& timing = executor.timings()[i];
    EXPECT_EQ(timing.step, &steps[i]);
    EXPECT_GE(timing.start, i == 0 ? start : executor.timings()[i - 1].end);
    EXPECT_GE(timing.end, timing.start);
  }
  EXPECT_LE(executor.timings().back().end, SteadySeconds() + kClockSlack);
}

}  // namespace

std::string CheckSteps(Backend& backend, World& world, StepExtra extra) {
  Executor executor(MakeProgram(world, extra), backend, kType);
  executor.Join(world, backend.Connect(world, GroupUsesOf(executor.program())));
  executor.feed().Put(1, Array::FromDoubles({kTotalCount}, {1, 2, 3, 4}));
  const auto feed = [&](double step) {
    executor.feed().Put(0, Array::FromDoubles({kTotalCount}, std::vector(kTotalCount, step)));
    executor.feed().Send();
  };
  feed(1);
  for (int step = 1; step <= kCheckedSteps; ++step) {
    executor.SetTimed(step == kTimedStep);
    Executor::Settings settings{};
    settings.fill(100 * step);
    const double start = SteadySeconds();
    const Executor::Totals totals = executor.Run(
        settings, 1, [](const StoreStep&, int64_t, const Array&) {}, [&] { feed(step + 1); });
    for (int i = 0; i < kTotalCount; ++i) {
      const int one = i < step - kFirstRow ? 1 : 0;
      EXPECT_EQ(totals[i], world.size() * (step * (101 + i) + one)) << "in step " << step;
    }
    if (step == kTimedStep) ExpectTimedSince(executor, start);
  }
  return executor.recording_notice();
}

}  // namespace partita
