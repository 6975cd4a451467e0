#pragma once

#include <cudnn_graph.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "graph/shape.h"
#include "runtime/cuda/dnn_descriptor.h"
#include "runtime/cuda/dnn_target.h"

namespace partita::cuda {

// y = x * w, over two or three spatial dimensions, each padded alike at both ends. cuDNN finds the
// number of groups from the shapes. These have the channels second, though in memory they are last.
struct ConvolutionShape {
  // Which of the three is computed, as a gradient if it is not y.
  enum class Result : uint8_t { kY, kX, kW };

  Result result = Result::kY;
  DType dtype = DType::kFloat32;
  Shape x, w, y;
  Shape strides, dilations, pads;
  bool tf32 = false;
  bool may_vary = false;  // Engines may sum with atomics.
  int64_t workspace_budget = 0;

  std::string ToString() const;
};

// One of cuDNN's engines that keeps its inputs' precision.
class DnnConvolution {
 public:
  // Up to `most` within the budget, in the order of cuDNN's heuristics, or else the one that needs
  // the least workspace. Throws InputError if there is none.
  static std::vector<DnnConvolution> Candidates(const DnnTarget& target,
                                                const ConvolutionShape& shape, size_t most);

  bool UsesTensorCores() const { return tensor_cores_; }
  int64_t WorkspaceBytes() const;
  void Run(const void* x, const void* w, const void* y, void* workspace) const;

 private:
  DnnConvolution(cudnnHandle_t handle, DnnDescriptor plan, bool tensor_cores)
      : handle_(handle), plan_(std::move(plan)), tensor_cores_(tensor_cores) {}

  cudnnHandle_t handle_;
  DnnDescriptor plan_;
  bool tensor_cores_;
};

}  // namespace partita::cuda
