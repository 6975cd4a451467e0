// Strided batches of column-major products, with epilogues. Like the real library, it refuses
// types that its manual does not pair, shapes and batches that do not agree, settings of the wrong
// size and pointers that are not aligned. It also refuses what the manual leaves undefined: results
// that overlap each other or a factor. Its rules for FP8 are those of the manual's sections "Narrow
// Precision Data Types Usage" and "cublasLtMatmul", for the simulated GPU's compute capability.
#include <cublasLt.h>

#include <Eigen/Core>
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <utility>

#include "graph/array.h"
#include "ops_info/ops/scalar_functions.h"
#include "tests/runtime/cuda/simulator/libraries.h"
#include "tests/runtime/cuda/simulator/node.h"

struct cublasLtContext {};

namespace {

using partita::DType;
namespace simulator = partita::simulator;

constexpr size_t kWorkspaceBytes = 512;
constexpr int kAlgorithms = 2;
constexpr DType kE4m3 = DType::kUInt8;

struct Layout : cublasLtMatrixLayoutOpaque_t {
  DType dtype;
  int64_t rows, columns, leading;
  int32_t items = 1;
  int64_t item_stride = 0;

  int64_t ByteOffset(int64_t item, int64_t column) const {
    return (item * item_stride + column * leading) * SizeOf(dtype);
  }
  int64_t ItemElements() const { return (columns - 1) * leading + rows; }
  int64_t Bytes() const { return ((items - 1) * item_stride + ItemElements()) * SizeOf(dtype); }
  // One after another, or else side by side within the leading dimension.
  bool ItemsAreApart() const {
    return items == 1 || item_stride >= ItemElements() ||
           (item_stride >= rows && (items - 1) * item_stride + rows <= leading);
  }
};

struct Scales {
  int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  const void* data = nullptr;

  bool AreForHopper() const {
    return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F ||
           mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
  }

  // For one element of a factor that has `outers` lines of `inners` terms.
  double At(int64_t outer, int64_t inner, int64_t outers, int64_t inners) const {
    const auto* floats = static_cast<const float*>(data);
    const int64_t blocks = (inners + 127) / 128;
    switch (mode) {
      case CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F: return floats[inner / 128 * outers + outer];
      case CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F:
        return floats[outer / 128 * ((blocks + 3) / 4 * 4) + inner / 128];
      case CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0: {
        const int64_t tile = (outer / 128 * blocks + inner / 128) * 512;
        const int exponent = static_cast<const uint8_t*>(
            data)[tile + outer % 32 * 16 + outer % 128 / 32 * 4 + inner % 128 / 32];
        return exponent == 255 ? NAN : std::ldexp(1.0, exponent - 127);
      }
      default: return data == nullptr ? 1 : *floats;
    }
  }
};

struct Product : cublasLtMatmulDescOpaque_t {
  int32_t a_operation = CUBLAS_OP_N;
  int32_t b_operation = CUBLAS_OP_N;
  bool tf32 = false;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  void* auxiliary = nullptr;
  int64_t auxiliary_leading = 0;
  Scales a_scales, b_scales;

  bool Has(uint32_t bits) const { return (epilogue & bits) == bits; }
  bool Activates() const { return Has(CUBLASLT_EPILOGUE_GELU) || Has(CUBLASLT_EPILOGUE_DGELU); }
};

struct Preference : cublasLtMatmulPreferenceOpaque_t {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = 0;
};

template <typename T>
cublasStatus_t Assign(T& setting, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&setting), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

const Layout& LayoutOf(cublasLtMatrixLayout_t handle) { return static_cast<Layout&>(*handle); }

bool TakesScaleModes(const Scales& a, const Scales& b, int capability) {
  if (a.AreForHopper() && b.AreForHopper()) {
    return capability == 90 && (a.mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F ||
                                b.mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  }
  if (a.mode != b.mode) return false;
  return a.mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0
             ? capability >= 100
             : a.mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F && capability >= 89;
}

cublasStatus_t ValidateFp8(const Product& product, const Layout& a, const Layout& b,
                           const Layout& c, const Layout& d) {
  const simulator::Gpu gpu = simulator::CurrentGpu();
  for (const Scales& scales : {product.a_scales, product.b_scales}) {
    const bool needs_data = scales.mode != CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    if (needs_data &&
        (scales.data == nullptr || reinterpret_cast<uintptr_t>(scales.data) % 16 != 0))
      return CUBLAS_STATUS_INVALID_VALUE;
  }
  const bool is_tn = product.a_operation == CUBLAS_OP_T && product.b_operation == CUBLAS_OP_N;
  const auto is_aligned = [](const Layout& layout) {
    return layout.rows * SizeOf(layout.dtype) % 16 == 0 &&
           layout.leading * SizeOf(layout.dtype) % 16 == 0;
  };
  const bool served =
      TakesScaleModes(product.a_scales, product.b_scales, 10 * gpu.major + gpu.minor) &&
      (is_tn || gpu.major == 10) && b.dtype == kE4m3 && c.dtype == d.dtype && IsFloat(d.dtype) &&
      is_aligned(a) && is_aligned(b) && is_aligned(c) && is_aligned(d) && !product.tf32 &&
      (!product.a_scales.AreForHopper() || (d.rows % 4 == 0 && d.columns % 4 == 0)) &&
      // The manual promises no activation, and a float32 result takes a bias in bf16.
      !product.Activates() && (!product.Has(CUBLASLT_EPILOGUE_BIAS) || IsHalf(d.dtype));
  return served ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t Validate(const Product& product, const Layout& a, const Layout& b, const Layout& c,
                        const Layout& d) {
  const auto extents = [](const Layout& layout, int32_t operation = CUBLAS_OP_N) {
    return operation == CUBLAS_OP_N ? std::pair(layout.rows, layout.columns)
                                    : std::pair(layout.columns, layout.rows);
  };
  const auto [m, k] = extents(a, product.a_operation);
  if (extents(b, product.b_operation) != std::pair(k, d.columns) || d.rows != m ||
      extents(c) != extents(d) || a.items != d.items || b.items != d.items || c.items != d.items ||
      !d.ItemsAreApart() || product.auxiliary_leading % 8 != 0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (a.dtype == kE4m3) return ValidateFp8(product, a, b, c, d);
  if (product.a_scales.data != nullptr || product.b_scales.data != nullptr)
    return CUBLAS_STATUS_INVALID_VALUE;
  const bool types_pair = a.dtype == b.dtype && c.dtype == d.dtype &&
                          (d.dtype == a.dtype || d.dtype == DType::kFloat32) &&
                          (!product.tf32 || a.dtype == DType::kFloat32);
  return types_pair ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

bool Overlap(const void* x, int64_t x_bytes, const void* y, int64_t y_bytes) {
  const int64_t distance = reinterpret_cast<intptr_t>(y) - reinterpret_cast<intptr_t>(x);
  return distance < x_bytes && -distance < y_bytes;
}

double FromE4m3(double code) {
  const int bits = static_cast<int>(code), exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
  return bits >= 128 ? -magnitude : magnitude;
}

// The sums run along the rows of `codes`.
Eigen::MatrixXd Scaled(Eigen::MatrixXd codes, const Scales& scales) {
  for (int64_t i = 0; i < codes.rows(); ++i) {
    for (int64_t j = 0; j < codes.cols(); ++j)
      codes(i, j) = FromE4m3(codes(i, j)) * scales.At(i, j, codes.rows(), codes.cols());
  }
  return codes;
}

Eigen::MatrixXd Read(const void* data, const Layout& layout, int64_t item,
                     int32_t operation = CUBLAS_OP_N) {
  Eigen::MatrixXd matrix(layout.rows, layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column) {
    ConvertElements(static_cast<const std::byte*>(data) + layout.ByteOffset(item, column),
                    layout.dtype, matrix.col(column).data(), DType::kFloat64, layout.rows);
  }
  if (operation == CUBLAS_OP_T) matrix.transposeInPlace();
  return matrix;
}

void Write(const Eigen::MatrixXd& matrix, void* data, const Layout& layout, int64_t item) {
  for (int64_t column = 0; column < layout.columns; ++column) {
    ConvertElements(matrix.col(column).data(), DType::kFloat64,
                    static_cast<std::byte*>(data) + layout.ByteOffset(item, column), layout.dtype,
                    layout.rows);
  }
}

// TF32 keeps 10 of a float's 23 fraction bits.
double ToTf32(double value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) >> 13 << 13);
}

// d = epilogue(alpha a b + beta c).
struct Multiplication {
  Product product;
  float alpha, beta;
  const void *a, *b, *c;
  void* d;
  Layout a_layout, b_layout, c_layout, d_layout;

  void RunItem(int64_t item) const {
    Eigen::MatrixXd left = Read(a, a_layout, item, product.a_operation);
    Eigen::MatrixXd right = Read(b, b_layout, item, product.b_operation);
    if (a_layout.dtype == kE4m3) {
      left = Scaled(left, product.a_scales);
      right = Scaled(right.transpose(), product.b_scales).transpose();
    }
    for (Eigen::MatrixXd* factor : {&left, &right}) {
      if (product.tf32) *factor = factor->unaryExpr(&ToTf32);
    }
    Eigen::MatrixXd result = double{alpha} * left.lazyProduct(right);
    if (beta != 0) result += double{beta} * Read(c, c_layout, item);
    if (product.Has(CUBLASLT_EPILOGUE_BIAS)) {
      result.colwise() += Read(product.bias, {{}, d_layout.dtype, d_layout.rows, 1}, 0).col(0);
    }
    const Layout auxiliary = {
        {}, d_layout.dtype, d_layout.rows, d_layout.columns, product.auxiliary_leading};
    if (product.Has(CUBLASLT_EPILOGUE_GELU_AUX)) Write(result, product.auxiliary, auxiliary, item);
    if (product.Has(CUBLASLT_EPILOGUE_GELU)) {
      result = result.unaryExpr(&partita::scalar::GeluTanh<double>);
    } else if (product.Has(CUBLASLT_EPILOGUE_DGELU)) {
      result = result.binaryExpr(Read(product.auxiliary, auxiliary, item),
                                 &partita::scalar::GeluTanhGrad<double>);
    }
    Write(result, d, d_layout, item);
  }
};

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) { return "simulated error"; }

size_t cublasLtGetVersion() { return 0; }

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
  if (type != CUDA_R_16F && type != CUDA_R_16BF && type != CUDA_R_32F && type != CUDA_R_8F_E4M3) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const DType dtype = type == CUDA_R_8F_E4M3 ? kE4m3
                      : type == CUDA_R_16F   ? DType::kFloat16
                      : type == CUDA_R_16BF  ? DType::kBFloat16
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
  const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  if ((compute != CUBLAS_COMPUTE_32F && !tf32) || scale != CUDA_R_32F) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  *product = new Product{.tf32 = tf32};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  auto& product = static_cast<Product&>(*handle);
  switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return Assign(product.a_operation, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return Assign(product.b_operation, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return Assign(product.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return Assign(product.bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return Assign(product.auxiliary, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE: return Assign(product.a_scales.mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE: return Assign(product.b_scales.mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return Assign(product.a_scales.data, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return Assign(product.b_scales.data, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
      return Assign(product.auxiliary_leading, value, bytes);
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

// It has no epilogue for a single row or column.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t product_handle,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int most,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  constexpr int32_t kMostItems = 65535;
  const auto& product = static_cast<const Product&>(*product_handle);
  const Layout& layout = LayoutOf(d);
  const cublasStatus_t status = Validate(product, LayoutOf(a), LayoutOf(b), LayoutOf(c), layout);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  const bool is_vector = layout.rows == 1 || layout.columns == 1;
  if (layout.items > kMostItems || (is_vector && product.epilogue != CUBLASLT_EPILOGUE_DEFAULT)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const bool has_room = static_cast<Preference&>(*preference).workspace_bytes >= kWorkspaceBytes;
  *count = has_room ? std::min(most, kAlgorithms) : 0;
  for (int i = 0; i < *count; ++i) {
    results[i] = {.algo = {{static_cast<uint64_t>(i)}}, .workspaceSize = kWorkspaceBytes};
  }
  return CUBLAS_STATUS_SUCCESS;
}

// Its activations are as slow as its slow algorithms.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product_handle,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_handle,
                              const void* b, cublasLtMatrixLayout_t b_handle, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_handle, void* d,
                              cublasLtMatrixLayout_t d_handle,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const auto& product = static_cast<const Product&>(*product_handle);
  const Multiplication work = {product,
                               *static_cast<const float*>(alpha),
                               *static_cast<const float*>(beta),
                               a,
                               b,
                               c,
                               d,
                               LayoutOf(a_handle),
                               LayoutOf(b_handle),
                               LayoutOf(c_handle),
                               LayoutOf(d_handle)};
  for (const void* pointer :
       std::initializer_list<const void*>{a, b, c, d, product.bias, product.auxiliary, workspace}) {
    if (reinterpret_cast<uintptr_t>(pointer) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  }
  const cublasStatus_t status =
      Validate(product, work.a_layout, work.b_layout, work.c_layout, work.d_layout);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  const int32_t items = work.d_layout.items;
  const auto meets_d = [&](const void* data, int64_t bytes) {
    return Overlap(d, work.d_layout.Bytes(), data, bytes);
  };
  const bool in_place = c == d && c_handle == d_handle;
  if (workspace_bytes < kWorkspaceBytes || meets_d(workspace, workspace_bytes) ||
      meets_d(a, work.a_layout.Bytes()) || meets_d(b, work.b_layout.Bytes()) ||
      (!in_place && meets_d(c, work.c_layout.Bytes()))) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const simulator::LibraryRun run = {static_cast<int>(algorithm->data[0]),
                                     product.Has(CUBLASLT_EPILOGUE_BIAS), product.Activates()};
  simulator::Enqueue(stream, [=] {
    std::memset(workspace, 0xFF, kWorkspaceBytes);
    for (int64_t item = 0; item < items; ++item) work.RunItem(item);
    simulator::latest_run = run;
    if (run.algorithm != simulator::kFastestAlgorithm || run.activated) {
      simulator::LetTimePass(simulator::kSlowAlgorithmSeconds);
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
