#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cpu/kernels.h"

namespace partita::cpu {

// Whether oneDNN has fast kernels for `dtype` on this processor.
bool OneDnnServes(DType dtype);

// c[batch,m,n] = a[batch,m,k] * b[batch,k,n], all dense.
struct Gemm {
  DType dtype = DType::kFloat32;
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  bool transpose_a = false;  // `a` holds [batch,k,m].
  bool transpose_b = false;  // `b` holds [batch,n,k].
};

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
