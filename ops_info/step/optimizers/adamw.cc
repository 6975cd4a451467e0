#include "ops_info/step/optimizers/optimizer_info.h"

namespace partita {
namespace {

class AdamWInfo : public OptimizerInfo {
 public:
  std::string_view Name() const override { return "adamw"; }

  void WriteUpdate(UpdateBuilder& update) const override {
    update.State("mean");
    update.State("variance");
    update.RunKernel("AdamWUpdate", {});
  }
};

}  // namespace

const OptimizerInfo& AdamWOptimizer() {
  static const AdamWInfo kInfo;
  return kInfo;
}

}  // namespace partita
