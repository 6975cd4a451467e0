#pragma once

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "graph/dtype.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/kernels/product.h"
#include "runtime/cuda/owned.h"

namespace partita::cuda {

// Elements from one item of a batch to the next, where they are parts of larger matrices. 0 means
// that they follow each other. That of c serves all that is shaped like the result.
struct ItemStrides {
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
};

// How a factor in FP8 has its scales. Each is a scale mode of cuBLASLt's.
enum class Scaling : uint8_t {
  kNone,
  kRuns,       // As an fp8::Matrix has them.
  kSquares,    // As a square one has them.
  kExponents,  // A byte for each 32 terms, in tiles.
};

// z = a b + bias + addend, and y = activation(z). Sums are kept in float32.
struct GemmProblem {
  ProductShape shape;
  DType factors = DType::kFloat32;  // kUInt8 stands for E4M3.
  DType result = DType::kFloat32;   // Also that of the bias, the addend and `saved`.
  bool has_bias = false;
  bool has_addend = false;
  Activation activation = Activation::kNone;
  bool keeps_sum = false;
  bool tf32 = false;
  bool timed = false;  // Otherwise every GPU of one model takes the same algorithm.
  int64_t workspace_budget = 0;
  ItemStrides strides;  // Only for a problem without a bias or an activation.
  Scaling a_scaling = Scaling::kNone;
  Scaling b_scaling = Scaling::kNone;

  std::string ToString() const;
};

// Aligned to 256 bytes. What the problem lacks is null, and y may be the addend.
struct GemmOperands {
  const void *a, *b, *bias, *addend, *saved;
  void *y, *z;
  void* workspace;
  const void* a_scales = nullptr;
  const void* b_scales = nullptr;
};

// Matrix products by cuBLASLt, with the algorithm chosen once.
class Gemm {
 public:
  // Throws InputError if cuBLASLt has no algorithm.
  Gemm(Device& device, const GemmProblem& problem);

  int64_t WorkspaceBytes() const { return workspace_bytes_; }
  void Run(cudaStream_t stream, const GemmOperands& operands) const;

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  using Description = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

  // How much cuBLASLt does beyond the product and the addend. A kernel of ours does the rest.
  enum Reach : uint8_t { kNoEpilogue, kBias, kActivation };

  struct Algorithm {
    cublasLtMatmulAlgo_t algorithm = {};
    int64_t workspace_bytes = 0;
    Reach reach = kNoEpilogue;
  };

  // One call, for the items of the batch from `first` on.
  struct Part {
    int64_t first = 0;
    int32_t items = 1;
    Layout a, b, c;
    Algorithm chosen;
  };

  void Describe(Reach reach, cublasLtEpilogue_t epilogue);
  void AddSuggestions(const Part& part, Reach reach, std::vector<Algorithm>& algorithms) const;
  Algorithm Choose(Device& device, const Part& part) const;
  void RunPart(cudaStream_t stream, const Part& part, const Algorithm& algorithm,
               const GemmOperands& operands) const;

  cublasLtHandle_t handle_;
  GemmProblem problem_;
  ItemStrides strides_;                      // None is 0.
  std::array<Description, 3> descriptions_;  // For each reach that the problem allows.
  std::vector<Part> parts_;
  int64_t workspace_bytes_ = 0;
};

// Calls with equal problems share one.
std::shared_ptr<const Gemm> SharedGemm(Device& device, const GemmProblem& problem);

}  // namespace partita::cuda
