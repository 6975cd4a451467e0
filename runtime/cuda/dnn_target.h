#pragma once

#include <cudnn_graph.h>

#include <string>

namespace partita::cuda {

// The GPU that cuDNN plans for. One that is only described needs no driver, and runs nothing.
struct DnnTarget {
  cudnnHandle_t handle = nullptr;
  std::string description;  // Without a handle: the JSON form of cuDNN's device properties.
};

}  // namespace partita::cuda
