#pragma once

#include <span>
#include <string>

#include "cost_model/traffic_cost.h"
#include "ops_info/op_info.h"

namespace partita {

// One kernel's measured time.
struct KernelSample {
  std::string op;
  DType dtype = DType::kFloat32;
  Work work;
  double seconds = 0;
  double weight = 1;  // Only its ratio to the others' counts.
};

// `device` with the rates, the cache and the operators' own speeds that explain the samples best.
// Of the matrix rates it fits that of `precision`, and the others follow in proportion.
Device FitDevice(Device device, DType precision, std::span<const KernelSample> samples);

// `gpu` with the bandwidth of its typical kernel without products, and the matrix rates at which
// all the samples together take their time. How well a GPU's kernel does depends more on its shape
// than on its operator, so operators get no speeds of their own.
Device FitGpu(Device gpu, std::span<const KernelSample> samples);

// `device` with only the matrix rate of `precision` fitted.
Device FitMatrixRate(Device device, DType precision, std::span<const KernelSample> samples);

// One collective's or message's measured time, with TrafficSeconds' arguments.
struct TrafficSample {
  TrafficKind kind = TrafficKind::kAllReduce;
  Spread spread;
  double bytes = 0;
  double seconds = 0;
};

// The cluster's link between nodes if the samples cross it, which all or none must, or else the one
// inside a node, fitted to them.
Link FitLink(Cluster cluster, std::span<const TrafficSample> samples);

}  // namespace partita
