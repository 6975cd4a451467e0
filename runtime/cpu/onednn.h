#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cpu/gemm.h"
#include "runtime/cpu/kernels.h"

namespace partita::cpu {

// Whether oneDNN has fast kernels for `dtype` on this processor.
bool OneDnnServes(DType dtype);

std::unique_ptr<Kernel> PrepareGemm(const Gemm& gemm, const Context& context);

// One of the three products that relate dense x, w and y. The images have their channels last.
struct Convolution {
  enum Pass : uint8_t {
    kForward,         // (x, w) -> y
    kInputGradient,   // (y, w) -> x
    kWeightGradient,  // (y, x) -> w
  };

  Pass pass = kForward;
  DType dtype = DType::kFloat32;
  Shape x, w, y;
  Attributes window;
};

std::unique_ptr<Kernel> PrepareConvolution(const Convolution& convolution, const Context& context);

}  // namespace partita::cpu
