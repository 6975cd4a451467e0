#include "runtime/cpu/outside_kernels.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/error.h"
#include "runtime/cpu/kernels.h"

namespace partita {
namespace {

// Filled before main starts, and only read afterwards.
auto& Registry() {
  static auto& registry = *new std::map<std::string, CpuKernel>;
  return registry;
}

}  // namespace

bool RegisterCpuKernel(std::string op, CpuKernel kernel) {
  const bool is_new = Registry().emplace(std::move(op), std::move(kernel)).second;
  PARTITA_CHECK(is_new);
  return true;
}

namespace cpu {

bool HasOutsideKernel(const std::string& op) { return Registry().contains(op); }

std::unique_ptr<Kernel> PrepareOutside(const Call& call, const Context& context) {
  for (const auto* types : {&call.inputs, &call.outputs}) {
    if (std::ranges::count(*types, DType::kFloat64, &TensorType::dtype) > 0) RefuseTypes(call);
  }
  for (const auto* types : {&call.inputs, &call.outputs}) {
    if (std::ranges::any_of(*types, IsHalf, &TensorType::dtype))
      return PrepareWidened(PrepareOutside, call, context);
  }
  return MakeKernel([call, &kernel = Registry().at(call.op)](Inputs inputs, Outputs outputs) {
    kernel(call, inputs, outputs);
  });
}

}  // namespace cpu
}  // namespace partita
