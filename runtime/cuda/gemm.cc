// cuBLASLt is column-major, and so sees each of our matrices as its transpose. It is asked for
// c' = b' a', with b as its first operand, and its bias then runs along our rows.
#include "runtime/cuda/gemm.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>

#include "graph/arithmetic.h"
#include "graph/error.h"
#include "ops_info/fp8/matrix.h"
#include "runtime/cuda/tuning.h"

namespace partita::cuda {
namespace {

constexpr const char* kPreparing = "preparing a matrix product";
// Below a grid's limit of 65,535 in its third dimension, and such that every part stays aligned.
constexpr int64_t kMostItems = 1 << 15;
constexpr int kMostSuggestions = 8;

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kUInt8) return CUDA_R_8F_E4M3;
  if (dtype == DType::kFloat16) return CUDA_R_16F;
  return dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

int32_t ModeOf(Scaling scaling) {
  if (scaling == Scaling::kExponents) return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
  return scaling == Scaling::kSquares ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                                      : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
}

// Scratch memory is filled as floats, so two codes stand in a bf16.
TensorType ScratchFactor(DType dtype, int64_t count) {
  if (dtype == DType::kUInt8) return {DType::kBFloat16, {CeilDiv(count, 2)}};
  return {dtype, {count}};
}

// Enough for any scaling.
TensorType ScratchScales(Scaling scaling, int64_t rows, int64_t terms) {
  if (scaling == Scaling::kNone) return {DType::kFloat32, {0}};
  return {DType::kFloat32, {RoundUp(rows, fp8::kBlock), CeilDiv(terms, fp8::kBlock)}};
}

template <typename Handle, typename Attribute, typename Value>
void Set(cublasStatus_t (*set)(Handle, Attribute, const void*, size_t), Handle handle,
         Attribute attribute, Value value) {
  Check(set(handle, attribute, static_cast<const void*>(&value), sizeof(value)), kPreparing);
}

cublasLtMatrixLayout_t NewLayout(DType dtype, int64_t rows, int64_t columns, bool transposed,
                                 int32_t items, int64_t stride) {
  if (transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  Check(cublasLtMatrixLayoutCreate(&layout, TypeOf(dtype), /*rows=*/columns, /*cols=*/rows,
                                   /*ld=*/columns),
        kPreparing);
  if (items > 1) {
    Set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, items);
    Set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        stride);
  }
  return layout;
}

// cuBLASLt's GELU is the tanh form, to no stated accuracy, so it serves 16-bit results only. Its
// ReLU is not said to keep NaNs, nor is GELU said to work with scales for blocks.
std::optional<cublasLtEpilogue_t> ActivatingEpilogue(const GemmProblem& problem) {
  const bool suits = IsHalf(problem.result) && !problem.has_addend && problem.shape.batch == 1 &&
                     problem.shape.n % 8 == 0 && IsFloat(problem.factors);
  if (!suits) return std::nullopt;
  if (problem.activation == Activation::kGeluTanhGrad && !problem.has_bias && !problem.keeps_sum) {
    return CUBLASLT_EPILOGUE_DGELU;
  }
  if (problem.activation != Activation::kGeluTanh) return std::nullopt;
  if (problem.keeps_sum) {
    return problem.has_bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  }
  return problem.has_bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
}

bool HasAuxiliary(const GemmProblem& problem) {
  return problem.keeps_sum || problem.activation == Activation::kGeluTanhGrad;
}

ItemStrides StridesOf(const GemmProblem& problem) {
  const ProductShape& shape = problem.shape;
  return {std::max(problem.strides.a, shape.m * shape.k),
          std::max(problem.strides.b, shape.k * shape.n),
          std::max(problem.strides.c, shape.m * shape.n)};
}

template <typename Void>
Void* Skip(Void* pointer, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return pointer == nullptr ? nullptr : static_cast<Byte*>(pointer) + bytes;
}

}  // namespace

std::string GemmProblem::ToString() const {
  return fmt::format(
      "{} of {} [{},{}]{} x [{},{}]{} -> {}, bias={:d} addend={:d} activation={} sum={:d} "
      "tf32={:d} timed={:d} strides={},{},{} scaling={},{} in {}",
      shape.batch, NameOf(factors), shape.m, shape.k, shape.a_transposed ? "T" : "", shape.k,
      shape.n, shape.b_transposed ? "T" : "", NameOf(result), has_bias, has_addend,
      static_cast<int>(activation), keeps_sum, tf32, timed, strides.a, strides.b, strides.c,
      static_cast<int>(a_scaling), static_cast<int>(b_scaling), workspace_budget);
}

Gemm::Gemm(Device& device, const GemmProblem& problem)
    : handle_(device.Blas()), problem_(problem), strides_(StridesOf(problem)) {
  PARTITA_CHECK(problem.strides.c == 0 ||
                (!problem.has_bias && problem.activation == Activation::kNone));
  Describe(kNoEpilogue, CUBLASLT_EPILOGUE_DEFAULT);
  if (problem.has_bias) Describe(kBias, CUBLASLT_EPILOGUE_BIAS);
  // On large products such an epilogue can be slower than two kernels, so it must win a race.
  if (const auto epilogue = ActivatingEpilogue(problem); epilogue && problem.timed) {
    Describe(kActivation, *epilogue);
  }
  const auto& [batch, m, n, k, a_transposed, b_transposed] = problem.shape;
  for (int64_t first = 0; first < batch; first += kMostItems) {
    const int32_t items = std::min(kMostItems, batch - first);
    Part part = {.first = first,
                 .items = items,
                 .a = Layout(NewLayout(problem.factors, m, k, a_transposed, items, strides_.a)),
                 .b = Layout(NewLayout(problem.factors, k, n, b_transposed, items, strides_.b)),
                 .c = Layout(NewLayout(problem.result, m, n, false, items, strides_.c))};
    part.chosen = Choose(device, part);
    workspace_bytes_ = std::max(workspace_bytes_, part.chosen.workspace_bytes);
    parts_.push_back(std::move(part));
  }
}

void Gemm::Describe(Reach reach, cublasLtEpilogue_t epilogue) {
  const bool rounds = problem_.tf32 && problem_.factors == DType::kFloat32;
  cublasLtMatmulDesc_t handle = nullptr;
  Check(cublasLtMatmulDescCreate(
            &handle, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        kPreparing);
  descriptions_[reach].reset(handle);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    Set(cublasLtMatmulDescSetAttribute, handle, attribute, value);
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA,
      int32_t{problem_.shape.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
  set(CUBLASLT_MATMUL_DESC_TRANSB,
      int32_t{problem_.shape.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N});
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{epilogue});
  // The heuristics read only the alignment of these pointers.
  constexpr uintptr_t kAlignedAddress = 256;
  if (reach >= kBias && problem_.has_bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, kAlignedAddress);
  if (problem_.a_scaling != Scaling::kNone) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, ModeOf(problem_.b_scaling));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, ModeOf(problem_.a_scaling));
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, kAlignedAddress);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, kAlignedAddress);
  }
  if (reach == kActivation && HasAuxiliary(problem_)) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, kAlignedAddress);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{problem_.shape.n});
  }
}

void Gemm::AddSuggestions(const Part& part, Reach reach, std::vector<Algorithm>& algorithms) const {
  if (!descriptions_[reach]) return;
  cublasLtMatmulPreference_t preference = nullptr;
  Check(cublasLtMatmulPreferenceCreate(&preference), kPreparing);
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  Set(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
      static_cast<uint64_t>(problem_.workspace_budget));
  // The other schemes round the parts of a split sum to the result's type.
  const uint32_t schemes = IsHalf(problem_.result) ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                                                   : CUBLASLT_REDUCTION_SCHEME_MASK;
  Set(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      schemes);

  std::vector<cublasLtMatmulHeuristicResult_t> results(problem_.timed ? kMostSuggestions : 1);
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_, descriptions_[reach].get(), part.b.get(), part.a.get(), part.c.get(), part.c.get(),
      preference, results.size(), results.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return;
  Check(status, kPreparing);
  for (int i = 0; i < found; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    algorithms.push_back({results[i].algo, static_cast<int64_t>(results[i].workspaceSize), reach});
  }
}

Gemm::Algorithm Gemm::Choose(Device& device, const Part& part) const {
  const ProductShape& shape = problem_.shape;
  std::vector<Algorithm> algorithms;
  AddSuggestions(part, kActivation, algorithms);
  const size_t activating = algorithms.size();
  AddSuggestions(part, kBias, algorithms);
  if (algorithms.size() == activating) AddSuggestions(part, kNoEpilogue, algorithms);
  if (algorithms.empty()) {
    throw InputError(
        "cuBLASLt has no algorithm for the {} product [{},{}] x [{},{}]; use more `microbatches` "
        "or another `precision`",
        IsFloat(problem_.factors) ? NameOf(problem_.factors) : "FP8", shape.m, shape.k, shape.k,
        shape.n);
  }
  const auto like_result = [&](bool present) {
    return TensorType{problem_.result, {present ? part.items : 0, strides_.c}};
  };
  const auto run = [&](int candidate, std::span<void* const> at, void* workspace) {
    RunPart(
        device.Use(), part, algorithms[candidate],
        {at[0], at[1], at[2], at[3], /*saved=*/at[4], at[5], /*z=*/at[4], workspace, at[6], at[7]});
  };
  return algorithms[Fastest(
      device, {.problem = fmt::format("cuBLASLt {}: {} items of {}", cublasLtGetVersion(),
                                      part.items, problem_.ToString()),
               .multiplications = 1.0 * part.items * shape.m * shape.n * shape.k,
               .candidates = static_cast<int>(algorithms.size()),
               .operands = {ScratchFactor(problem_.factors, part.items * strides_.a),
                            ScratchFactor(problem_.factors, part.items * strides_.b),
                            {problem_.result, {shape.n}},
                            like_result(problem_.has_addend),
                            like_result(HasAuxiliary(problem_)),
                            like_result(true),
                            ScratchScales(problem_.a_scaling, shape.m, shape.k),
                            ScratchScales(problem_.b_scaling, shape.n, shape.k)},
               .workspace_bytes =
                   std::ranges::max(algorithms, {}, &Algorithm::workspace_bytes).workspace_bytes,
               .run = run})];
}

void Gemm::RunPart(cudaStream_t stream, const Part& part, const Algorithm& algorithm,
                   const GemmOperands& operands) const {
  // cuBLASLt reads the description as it queues the work, so one serves every call.
  cublasLtMatmulDesc_t description = descriptions_[algorithm.reach].get();
  const bool adds_bias = problem_.has_bias && algorithm.reach >= kBias;
  const bool activates = algorithm.reach == kActivation;
  if (adds_bias) {
    Set(cublasLtMatmulDescSetAttribute, description, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
        operands.bias);
  }
  if (activates && HasAuxiliary(problem_)) {
    Set(cublasLtMatmulDescSetAttribute, description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
        problem_.keeps_sum ? operands.z : operands.saved);
  }
  if (problem_.a_scaling != Scaling::kNone) {
    Set(cublasLtMatmulDescSetAttribute, description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
        operands.b_scales);
    Set(cublasLtMatmulDescSetAttribute, description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
        operands.a_scales);
  }
  void* d = problem_.keeps_sum && !activates ? operands.z : operands.y;
  const float alpha = 1;
  const float beta = problem_.has_addend ? 1 : 0;
  Check(cublasLtMatmul(handle_, description, &alpha, operands.b, part.b.get(), operands.a,
                       part.a.get(), &beta, problem_.has_addend ? operands.addend : d, part.c.get(),
                       d, part.c.get(), &algorithm.algorithm, operands.workspace,
                       algorithm.workspace_bytes, stream),
        "multiplying matrices");
  if (activates) return;
  LaunchFinishing(stream, {.dtype = problem_.result,
                           .count = part.items * problem_.shape.m * problem_.shape.n,
                           .z = d,
                           .y = operands.y,
                           .activation = problem_.activation,
                           .saved = operands.saved,
                           .bias = problem_.has_bias && !adds_bias ? operands.bias : nullptr,
                           .columns = problem_.shape.n});
}

void Gemm::Run(cudaStream_t stream, const GemmOperands& all) const {
  for (const Part& part : parts_) {
    const int64_t before = part.first * SizeOf(problem_.factors);
    const int64_t done = part.first * strides_.c * SizeOf(problem_.result);
    RunPart(stream, part, part.chosen,
            {Skip(all.a, before * strides_.a), Skip(all.b, before * strides_.b), all.bias,
             Skip(all.addend, done), Skip(all.saved, done), Skip(all.y, done), Skip(all.z, done),
             all.workspace, all.a_scales, all.b_scales});
  }
}

std::shared_ptr<const Gemm> SharedGemm(Device& device, const GemmProblem& problem) {
  return device.cache().Share<Gemm>("product " + problem.ToString(),
                                    [&] { return std::make_shared<Gemm>(device, problem); });
}

}  // namespace partita::cuda
