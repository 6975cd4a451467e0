#pragma once

#include <cudnn_graph.h>

#include <cstdint>

#include "graph/shape.h"
#include "runtime/cuda/dnn_descriptor.h"

namespace partita::cuda {

// y = x * w, over two or three spatial dimensions, each padded alike at both ends. cuDNN finds the
// number of groups from the shapes.
struct ConvolutionShape {
  // Which of the three is computed, as a gradient if it is not y.
  enum class Result : uint8_t { kY, kX, kW };

  Result result = Result::kY;
  DType dtype = DType::kFloat32;
  Shape x, w, y;
  Shape strides, dilations, pads;
};

// The first of cuDNN's engines that is deterministic and keeps its inputs' precision.
class DnnConvolution {
 public:
  // Throws InputError if there is none.
  DnnConvolution(cudnnHandle_t handle, const ConvolutionShape& shape);

  int64_t WorkspaceBytes() const;
  void Run(const void* x, const void* w, const void* y, void* workspace) const;

 private:
  cudnnHandle_t handle_;
  DnnDescriptor plan_;
};

}  // namespace partita::cuda
