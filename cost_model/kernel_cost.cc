#include "cost_model/kernel_cost.h"

#include <algorithm>
#include <cmath>

#include "ops_info/op_info.h"

namespace partita {
namespace {

double MatrixRate(const Device& device, DType dtype) {
  if (IsHalf(dtype)) return device.matrix_flops_16;
  return dtype == DType::kFloat64 ? device.matrix_flops_64 : device.matrix_flops_32;
}

// Its products take turns with a softmax inside one kernel, which has a tiling of its own.
bool IsFusedAttention(std::string_view op) { return op.starts_with("Attention"); }

double LeastSeconds(const Device& device, std::string_view op, const OpTypes& types,
                    const Work& work) {
  double rate = device.vector_flops;
  if (work.products) {
    rate = MatrixRate(device, types.inputs[0].dtype) *
           (IsFusedAttention(op) ? device.attention_efficiency : 1);
  }
  return std::max(work.flops / rate, work.bytes / device.memory_bandwidth);
}

// The operations that the matrix units could have done in the time that these products hold them.
double OccupiedFlops(const Device& device, const Work::Products& products) {
  const double side = device.tile_size;
  const double tiles = products.count * std::ceil(products.m / side) * std::ceil(products.n / side);
  // Libraries choose among tilings, so the last wave's idle places are taken at their mean, half a
  // wave. Where there are fewer tiles than that, they split the sums to keep the device busy.
  const double idle = std::min(tiles, device.tiles_per_wave / 2);
  return 2 * (tiles + idle) * side * side * (products.k + device.tile_startup_depth);
}

}  // namespace

double KernelSeconds(const Device& device, std::string_view op, const OpTypes& types) {
  const OpInfo& info = InfoOf(op);
  if (info.IsView()) return 0;
  const Work work = info.WorkOf(types);
  double seconds = LeastSeconds(device, op, types, work);
  if (work.products && !IsFusedAttention(op)) {
    const double tiled =
        OccupiedFlops(device, *work.products) / MatrixRate(device, types.inputs[0].dtype);
    // Products that would leave their tiles nearly empty run on the vector units.
    seconds = std::max(seconds, std::min(tiled, work.flops / device.vector_flops));
  }
  return device.kernel_seconds + seconds;
}

double LeastWorkSeconds(const Device& device, std::string_view op, const OpTypes& types) {
  return LeastSeconds(device, op, types, InfoOf(op).WorkOf(types));
}

double MemorySeconds(const Device& device, double bytes) {
  return device.kernel_seconds + bytes / device.memory_bandwidth;
}

}  // namespace partita
