#include "cost_model/kernel_cost.h"

#include <algorithm>

#include "ops_info/op_info.h"

namespace partita {
namespace {

double MatrixRate(const Device& device, DType dtype) {
  if (IsHalf(dtype)) return device.matrix_flops_16;
  return dtype == DType::kFloat64 ? device.matrix_flops_64 : device.matrix_flops_32;
}

}  // namespace

double KernelSeconds(const Device& device, std::string_view op, const OpTypes& types) {
  return InfoOf(op).IsView() ? 0 : device.kernel_seconds + LeastWorkSeconds(device, op, types);
}

double LeastWorkSeconds(const Device& device, std::string_view op, const OpTypes& types) {
  const Work work = InfoOf(op).WorkOf(types);
  const double rate =
      work.products ? MatrixRate(device, types.inputs[0].dtype) : device.vector_flops;
  return std::max(work.flops / rate, work.bytes / device.memory_bandwidth);
}

double MemorySeconds(const Device& device, double bytes) {
  return device.kernel_seconds + bytes / device.memory_bandwidth;
}

}  // namespace partita
