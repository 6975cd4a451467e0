// Strided batches of column-major products. Like the real library, it refuses shapes that do not
// agree, settings of the wrong size and pointers that are not aligned.
#include <cublasLt.h>

#include <Eigen/Core>
#include <cstddef>
#include <cstring>

#include "graph/array.h"

struct cublasLtContext {};

namespace {

using partita::DType;

constexpr size_t kWorkspaceBytes = 512;

struct Layout : cublasLtMatrixLayoutOpaque_t {
  DType dtype;
  int64_t rows, columns, leading;
  int32_t items = 1;
  int64_t item_stride = 0;

  int64_t ByteOffset(int64_t item, int64_t column) const {
    return (item * item_stride + column * leading) * SizeOf(dtype);
  }
};

struct Product : cublasLtMatmulDescOpaque_t {
  int32_t a_operation = CUBLAS_OP_N;
  int32_t b_operation = CUBLAS_OP_N;
};

struct Preference : cublasLtMatmulPreferenceOpaque_t {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = 0;
};

template <typename T>
cublasStatus_t Assign(T& setting, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&setting, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Eigen::MatrixXd Read(const void* data, const Layout& layout, int64_t item, int32_t operation) {
  Eigen::MatrixXd matrix(layout.rows, layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column) {
    ConvertElements(static_cast<const std::byte*>(data) + layout.ByteOffset(item, column),
                    layout.dtype, matrix.col(column).data(), DType::kFloat64, layout.rows);
  }
  if (operation == CUBLAS_OP_T) matrix.transposeInPlace();
  return matrix;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) { return "simulated error"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  if (ld < static_cast<int64_t>(rows)) return CUBLAS_STATUS_INVALID_VALUE;
  const DType dtype = type == CUDA_R_16F    ? DType::kFloat16
                      : type == CUDA_R_16BF ? DType::kBFloat16
                                            : DType::kFloat32;
  *layout = new Layout{{}, dtype, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t bytes) {
  auto& layout = static_cast<Layout&>(*handle);
  switch (name) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return Assign(layout.items, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return Assign(layout.item_stride, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete static_cast<Layout*>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  *product = new Product;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  auto& product = static_cast<Product&>(*handle);
  switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return Assign(product.a_operation, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return Assign(product.b_operation, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  delete static_cast<Product*>(product);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  *preference = new Preference;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  auto& preference = static_cast<Preference&>(*handle);
  switch (name) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return Assign(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return Assign(preference.reductions, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  delete static_cast<Preference*>(preference);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  constexpr int32_t kMostItems = 65535;
  if (static_cast<const Layout*>(d)->items > kMostItems) return CUBLAS_STATUS_NOT_SUPPORTED;
  results[0] = {.workspaceSize = kWorkspaceBytes};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product_handle,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_handle,
                              const void* b, cublasLtMatrixLayout_t b_handle, const void* beta,
                              const void*, cublasLtMatrixLayout_t, void* d,
                              cublasLtMatrixLayout_t d_handle, const cublasLtMatmulAlgo_t*,
                              void* workspace, size_t workspace_bytes, cudaStream_t) {
  const auto& product = static_cast<const Product&>(*product_handle);
  const auto& a_layout = static_cast<const Layout&>(*a_handle);
  const auto& b_layout = static_cast<const Layout&>(*b_handle);
  const auto& d_layout = static_cast<const Layout&>(*d_handle);
  for (const void* pointer : std::initializer_list<const void*>{a, b, d, workspace}) {
    if (reinterpret_cast<uintptr_t>(pointer) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (workspace_bytes < kWorkspaceBytes || *static_cast<const float*>(beta) != 0 ||
      a_layout.items != d_layout.items || b_layout.items != d_layout.items) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  std::memset(workspace, 0xFF, kWorkspaceBytes);
  for (int64_t item = 0; item < d_layout.items; ++item) {
    const Eigen::MatrixXd left = Read(a, a_layout, item, product.a_operation);
    const Eigen::MatrixXd right = Read(b, b_layout, item, product.b_operation);
    if (left.cols() != right.rows() || left.rows() != d_layout.rows ||
        right.cols() != d_layout.columns) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    const Eigen::MatrixXd result = *static_cast<const float*>(alpha) * left.lazyProduct(right);
    for (int64_t column = 0; column < d_layout.columns; ++column) {
      ConvertElements(result.col(column).data(), DType::kFloat64,
                      static_cast<std::byte*>(d) + d_layout.ByteOffset(item, column),
                      d_layout.dtype, d_layout.rows);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
