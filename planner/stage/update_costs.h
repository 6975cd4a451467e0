#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "cost_model/resharding.h"
#include "ops_info/op_info.h"
#include "ops_info/step/step_graph.h"
#include "program/plan/plan.h"

namespace partita {

// What the optimizers' updates cost on one mesh. The step and the resharder must outlive it.
class UpdateCosts {
 public:
  UpdateCosts(const StepGraph& step, Resharder& resharder, bool fuse);

  // One parameter's part of a rank's step, from its summed gradient to the new weights in the type
  // `stored`. That takes the gradient's norm, the update and a cast.
  double Seconds(int update, const ParameterLayouts& layouts, DType stored);

 private:
  struct Kernel {
    std::string_view op;
    DType dtype = DType::kFloat32;
    Work work;  // For the whole parameter.
  };
  struct Kernels {
    std::vector<Kernel> on_shards;
    std::vector<Kernel> whole;
  };

  const Kernels& KernelsOf(int update);
  double WholePartSeconds(int update, Layout state);
  double TravelSeconds(const FactoredType& type, Layout state, bool returns) const;

  const StepGraph& step_;
  Resharder& resharder_;
  const bool fuse_;
  const double sharers_;  // How many ranks the whole parts keep busy, on average.
  std::map<int, Kernels> kernels_;
};

}  // namespace partita
