// cuBLASLt is column-major, and so sees each of our matrices as its transpose. It is asked for
// c' = b' a', with b as its first operand.
#include "runtime/cuda/gemm.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "graph/error.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {
namespace {

constexpr const char* kPreparing = "preparing a matrix product";
// What NVIDIA recommends for Hopper. An algorithm reserves only what it needs.
constexpr uint64_t kMostWorkspaceBytes = 32 << 20;
// Below a grid's limit of 65,535 in its third dimension, and such that every part stays aligned.
constexpr int64_t kMostItems = 1 << 15;

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kFloat16) return CUDA_R_16F;
  return dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

template <typename Handle, typename Attribute, typename Value>
void Set(cublasStatus_t (*set)(Handle, Attribute, const void*, size_t), Handle handle,
         Attribute attribute, Value value) {
  Check(set(handle, attribute, &value, sizeof(value)), kPreparing);
}

}  // namespace

Gemm::Gemm(cublasLtHandle_t handle, const ProductShape& shape, DType dtype)
    : handle_(handle), shape_(shape), dtype_(dtype) {
  cublasLtMatmulDesc_t product = nullptr;
  Check(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F), kPreparing);
  product_.reset(product);
  Set(cublasLtMatmulDescSetAttribute, product, CUBLASLT_MATMUL_DESC_TRANSA,
      int32_t{shape.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
  Set(cublasLtMatmulDescSetAttribute, product, CUBLASLT_MATMUL_DESC_TRANSB,
      int32_t{shape.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
  for (int64_t first = 0; first < shape.batch; first += kMostItems) {
    AddPart(first, std::min(kMostItems, shape.batch - first));
  }
}

Gemm::Layout Gemm::MakeLayout(int64_t rows, int64_t columns, bool transposed, int32_t items) const {
  if (transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t handle = nullptr;
  Check(cublasLtMatrixLayoutCreate(&handle, TypeOf(dtype_), /*rows=*/columns, /*cols=*/rows,
                                   /*ld=*/columns),
        kPreparing);
  Layout layout(handle);
  if (items > 1) {
    Set(cublasLtMatrixLayoutSetAttribute, handle, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, items);
    Set(cublasLtMatrixLayoutSetAttribute, handle, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        int64_t{rows * columns});
  }
  return layout;
}

void Gemm::AddPart(int64_t first, int32_t items) {
  Part part = {.first = first,
               .a = MakeLayout(shape_.m, shape_.k, shape_.a_transposed, items),
               .b = MakeLayout(shape_.k, shape_.n, shape_.b_transposed, items),
               .c = MakeLayout(shape_.m, shape_.n, false, items)};
  cublasLtMatmulPreference_t preference = nullptr;
  Check(cublasLtMatmulPreferenceCreate(&preference), kPreparing);
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  Set(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
      kMostWorkspaceBytes);
  // The other schemes round the parts of a split sum to the output's type.
  Set(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

  cublasLtMatmulHeuristicResult_t best = {};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_, product_.get(), part.b.get(), part.a.get(),
                                     part.c.get(), part.c.get(), preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) Check(status, kPreparing);
  if (found == 0) {
    throw InputError(
        "cuBLASLt has no algorithm for the {} product [{},{}] x [{},{}]; use more --microbatches "
        "or "
        "another --precision",
        NameOf(dtype_), shape_.m, shape_.k, shape_.k, shape_.n);
  }
  part.algorithm = best.algo;
  workspace_bytes_ = std::max<int64_t>(workspace_bytes_, best.workspaceSize);
  parts_.push_back(std::move(part));
}

void Gemm::Run(cudaStream_t stream, const void* a, const void* b, void* c, void* workspace) const {
  const float alpha = 1;
  const float beta = 0;
  for (const Part& part : parts_) {
    const int64_t skipped = part.first * SizeOf(dtype_);
    const void* part_a = static_cast<const std::byte*>(a) + skipped * shape_.m * shape_.k;
    const void* part_b = static_cast<const std::byte*>(b) + skipped * shape_.k * shape_.n;
    void* part_c = static_cast<std::byte*>(c) + skipped * shape_.m * shape_.n;
    Check(cublasLtMatmul(handle_, product_.get(), &alpha, part_b, part.b.get(), part_a,
                         part.a.get(), &beta, part_c, part.c.get(), part_c, part.c.get(),
                         &part.algorithm, workspace, workspace_bytes_, stream),
          "multiplying matrices");
  }
}

}  // namespace partita::cuda
