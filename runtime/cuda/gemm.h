#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <vector>

#include "graph/dtype.h"
#include "runtime/cuda/kernels/product.h"
#include "runtime/cuda/owned.h"

namespace partita::cuda {

// Matrix products by cuBLASLt, with the algorithm chosen once. Sums are kept in float32, and
// float32 inputs are never rounded to TF32.
class Gemm {
 public:
  Gemm(cublasLtHandle_t handle, const ProductShape& shape, DType dtype);

  int64_t WorkspaceBytes() const { return workspace_bytes_; }

  // All four must be aligned to 256 bytes.
  void Run(cudaStream_t stream, const void* a, const void* b, void* c, void* workspace) const;

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  // One call, for the items of the batch from `first` on.
  struct Part {
    int64_t first = 0;
    Layout a, b, c;
    cublasLtMatmulAlgo_t algorithm = {};
  };

  Layout MakeLayout(int64_t rows, int64_t columns, bool transposed, int32_t items) const;
  void AddPart(int64_t first, int32_t items);

  cublasLtHandle_t handle_;
  ProductShape shape_;
  DType dtype_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> product_;
  std::vector<Part> parts_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace partita::cuda
