// What an operator is follows from its info class, however its name starts.

#include <gtest/gtest.h>

#include "cost_model/kernel_cost.h"
#include "ops_info/op_info.h"
#include "ops_info/ops/dims.h"
#include "program/gpu/freedoms.h"
#include "program/gpu/prediction.h"

namespace partita {
namespace {

class OutsideInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "An operator from outside the tree."; }
  std::vector<TensorType> Infer(const Attributes&,
                                const std::vector<TensorType>& inputs) const override {
    return inputs;
  }
  Signature Factors(const OpTypes& types) const override { return BroadcastSignature(types); }
  std::vector<Sample> Samples() const override { return {}; }

  int64_t GpuScratchBytes(const OpTypes& types) const override { return 1000; }
  std::optional<std::string_view> SpeedClass(const OpTypes& types) const override { return "Slow"; }
};

const bool kRegistered = RegisterOp("AttentionPool", std::make_unique<OutsideInfo>()) &&
                         RegisterOp("ConvexHull", std::make_unique<OutsideInfo>());

TEST(Traits, DecideTheWorkspaceThePriceAndTheFreedoms) {
  Device gpu = FindPreset("h100")->device;
  gpu.kernel_seconds = 0;
  Device slow = gpu;
  slow.operators["Slow"] = {.arithmetic = 0.5, .memory = 0.5};
  const TensorType x = {DType::kFloat32, {4096}};
  for (const char* op : {"AttentionPool", "ConvexHull"}) {
    Call call = WholeCall(op, {{}, {x}, {x}});
    EXPECT_EQ(GpuWorkspaceBytes(call), 1000) << op;
    EXPECT_DOUBLE_EQ(KernelSeconds(slow, op, call), 2 * KernelSeconds(gpu, op, call)) << op;
    Grant({.tf32 = true, .may_vary = true}, call);
    EXPECT_EQ(call.attributes.ToString(), "") << op;
  }
}

}  // namespace
}  // namespace partita
