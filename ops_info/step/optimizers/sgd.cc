#include "ops_info/step/optimizers/optimizer_info.h"

namespace partita {
namespace {

class SgdInfo : public OptimizerInfo {
 public:
  std::string_view Name() const override { return "sgd"; }

  void WriteUpdate(UpdateBuilder& update) const override {
    Attributes attributes;
    if (update.group().has_momentum) {
      update.State("velocity");
      attributes.Set("has_velocity", 1);
    }
    update.RunKernel("SgdUpdate", attributes);
  }

  double DefaultWeightDecay() const override { return 0; }
  std::optional<double> DefaultMomentum() const override { return 0; }
  std::string StoredName(bool has_momentum) const override {
    return has_momentum ? "sgd with momentum" : "sgd";
  }
};

}  // namespace

const OptimizerInfo& SgdOptimizer() {
  static const SgdInfo kInfo;
  return kInfo;
}

}  // namespace partita
