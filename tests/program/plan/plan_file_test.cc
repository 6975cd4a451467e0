#include "program/plan/plan_file.h"

#include "io/file.h"
#include "ops_info/ops/functions.h"
#include "planner/planner.h"
#include "program/lower/lowering.h"
#include "program/plan/plan_check.h"
#include "program/program_text.h"
#include "tests/support/refusal.h"
#include "tests/training/random_model.h"

namespace partita {
namespace {

TEST(PlanFile, RoundTripsToTheSamePrograms) {
  for (int seed = 0; seed < 30; ++seed) {
    GraphBuilder builder;
    BuildRandomModel(builder, seed);
    const StepGraph step = MakeStepGraph(builder.graph(), {});
    const Cluster cluster = *FindPreset("h100");
    const Plan plan =
        FindPlan({step, cluster, step.batch, {}, RandomSearchOptions(cluster.devices, seed)}).plan;
    const PlanSubject subject{"random", "1", plan.ranks, plan.batch, "cross_entropy", "fp32"};
    const std::string text = PrintPlan(plan, step, subject);
    const Plan read = ParsePlan(text, "plan", step, subject);
    EXPECT_EQ(PrintPlan(read, step, subject), text) << seed;
    const auto program = [&](const Plan& of) {
      return ToString(Lower(step, of, cluster, {}, {seed % plan.ranks})[0], step);
    };
    EXPECT_EQ(program(read), program(plan)) << seed;
  }
}

class StoredPlan : public testing::Test {
 protected:
  StoredPlan() {
    GraphBuilder b;
    b.Output(
        Einsum("ab,bc->ac", {b.Input("x", DType::kFloat32, {4, 6}), b.Parameter("w", {6, 2})}));
    step_ = MakeStepGraph(b.graph(), {.loss = {LossKind::kMse}});
  }

  Plan Open(const std::string& from = "", const std::string& to = "") const {
    std::string text = ReadTextFile("tests/program/plan/plan_version_1.textproto", 1 << 20);
    text.replace(text.find(from), from.size(), to);
    return ParsePlan(text, "stored", step_, {"small", "0123456789abcdef", 3, 4, "mse", "fp32"});
  }

  StepGraph step_;
};

TEST_F(StoredPlan, OfVersion1Opens) {
  const Plan plan = Open();
  EXPECT_EQ(plan.microbatches, 2);
  EXPECT_EQ(plan.schedule, ScheduleKind::kZeroBubble);
  EXPECT_THAT(plan.devices.stages()[0].ranks, testing::ElementsAre(2, 0));
  EXPECT_EQ(plan.operators[0].recompute, Recompute::kNeeded);
  EXPECT_EQ(step_.KindOf(0).factors().InputLayout(plan.operators[0].strategy, 0),
            Layout().With(0, 0));
  EXPECT_EQ(plan.layouts[0].parameters.begin()->second.use, Layout().With(0, Layout::kPartial));
  EXPECT_EQ(plan.layouts[0].parameters.begin()->second.state, Layout().With(0, 1));
  EXPECT_EQ(plan.StageOf(1), 1);
}

TEST_F(StoredPlan, IsRefusedForAnotherJob) {
  EXPECT_REFUSED(Open("0123", "3210"), "stored: the plan is for another model");
  EXPECT_REFUSED(Open("batch: 4", "batch: 8"), "a batch of 8, but this job's is 4");
  EXPECT_REFUSED(Open("ranks: 3", "ranks: 4"), "a rank count of 4, but this job's is 3");
  EXPECT_REFUSED(Open("fp32", "bf16"), "the precision bf16");
  EXPECT_REFUSED(Open("[4, 6]", "[4, 7]"), "'x' with a shape of");
}

TEST_F(StoredPlan, IsRefusedIfItIsNewer) {
  EXPECT_REFUSED(Open("version: 1", "version: 2 new_field: 1"), "version 2");
}

TEST_F(StoredPlan, IsRefusedIfItIsNotLegal) {
  EXPECT_REFUSED(Open("operators { name: \"loss/Mul\"", "#"), "omits the operator 'loss/Mul'");
  EXPECT_REFUSED(Open("loss/Mul", "loss/Sub"), "'loss/Sub' twice");
  EXPECT_REFUSED(Open("parameters", "#"), "omits the parameter 'w'");
  EXPECT_REFUSED(Open("chunk: 1", "chunk: 2"), "needs a chunk below 2");
  EXPECT_REFUSED(Open("Sum\" chunk: 1 strategy: \"()", "Sum\" strategy: \"(-)"), "a later chunk");
  EXPECT_REFUSED(Open("[2, 0]", "[2, 3]"), "rank 3, outside 0 to 2");
  EXPECT_REFUSED(Open("mesh: [2]", "mesh: [3]"), "multiply to its 2 ranks");
  EXPECT_REFUSED(Open("microbatches: 2", "microbatches: 5"), "from 1 to 4 micro-batches");
  EXPECT_REFUSED(Open("recompute:", "slices: 257 recompute:"), "from 1 to 256 slices, not 257");
  EXPECT_REFUSED(Open("microbatches:", "tp_overlap: -1 microbatches:"), "tp_overlap must be from");
  EXPECT_REFUSED(Open("(a)", "(+)"), "cannot be partial. Correct it, or plan again");
  EXPECT_REFUSED(Open("ranks: [1]", "ranks: [1] mesh: [1]"), "stage 1's mesh");
  EXPECT_REFUSED(Open("[0, 1]", "[0, 1, 1]"), "chunk 2 has no operator");
  EXPECT_REFUSED(Open("shared", "shared { name: 'MatMul' layout: '(-)' } shared"),
                 "stage 0 has 'MatMul' twice");
}

TEST_F(StoredPlan, IsRefusedIfItsScheduleWouldFillMemory) {
  Plan plan = Open();
  plan.batch = plan.microbatches = kMaxMicrobatches;
  plan.chunk_stages.resize(257);
  EXPECT_REFUSED(CheckPlan(step_, plan), "65536 micro-batches in 257 chunks");
}

}  // namespace
}  // namespace partita
