#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "ops_info/ops/scalar_functions.h"
#include "ops_info/product_letters.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/widened_gemm.h"

namespace partita::cpu {
namespace {

constexpr size_t kMostInputs = 4;  // FusedMatMul's.

// An einsum as a batch of matrix products.
struct Einsum : ProductLetters {
  explicit Einsum(const Call& call) : ProductLetters(call) {
    // oneDNN wants its output untransposed; the transpose of a product swaps its factors.
    const size_t last_free = c.find_last_not_of(Group(true, true, true));
    swapped = last_free != std::string::npos && Has(a, c[last_free]);
    if (swapped) std::swap(a, b);
    batch = Group(true, true, true);
    m = Group(true, false, true);
    n = Group(false, true, true);
    k = Group(true, true, false);
  }

  // The copy of an operand from one order of its letters to another.
  StridedCopy Permutation(const std::string& from, const std::string& to) const {
    const Shape strides = RowMajorStrides(ShapeOf(from));
    StridedCopy copy{.extents = ShapeOf(to), .target_strides = RowMajorStrides(ShapeOf(to))};
    for (const char letter : to) copy.source_strides.push_back(strides[from.find(letter)]);
    return copy;
  }

  bool swapped;  // `a` is the call's second input.
  std::string batch, m, n, k;

 private:
  static bool Has(const std::string& letters, char letter) {
    return letters.find(letter) != std::string::npos;
  }

  // The letters that are in just these operands, in the order of the largest: it is the one that
  // had best not be copied.
  std::string Group(bool in_a, bool in_b, bool in_c) const {
    const std::string largest = std::ranges::max({in_a ? a : "", in_b ? b : "", in_c ? c : ""}, {},
                                                 [&](const std::string& x) { return SizeOf(x); });
    std::string group;
    for (const char letter : largest) {
      if (Has(a, letter) == in_a && Has(b, letter) == in_b && Has(c, letter) == in_c)
        group += letter;
    }
    return group;
  }
};

std::unique_ptr<Kernel> PrepareIntegerGemm(const Gemm& gemm, int threads) {
  const Parallel parallel(threads, gemm.batch * gemm.m, 4 * gemm.n * gemm.k);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const auto [dtype, batch, m, n, k, transpose_a, transpose_b] = gemm;
    parallel.ForEach([&](int64_t row) {
      const int64_t* a = static_cast<const int64_t*>(inputs[0]) + row / m * m * k;
      const int64_t* b = static_cast<const int64_t*>(inputs[1]) + row / m * k * n;
      const int64_t i = row % m;
      for (int64_t j = 0; j < n; ++j) {
        int64_t sum = 0;
        for (int64_t d = 0; d < k; ++d) {
          sum = scalar::Add(sum, scalar::Mul(a[transpose_a ? d * m + i : i * k + d],
                                             b[transpose_b ? j * k + d : d * n + j]));
        }
        static_cast<int64_t*>(outputs[0])[row * n + j] = sum;
      }
    });
  });
}

// An operand whose letters are in no order that a matrix product takes goes through the workspace.
struct Detour {
  std::shared_ptr<Kernel> copy;  // Null if the operand is used where it lies.
  Slot<std::byte> slot;

  void Copy(const void* from, void* to) const { copy->Run({&from, 1}, {&to, 1}, nullptr); }
};

Gemm GemmOf(const Einsum& e, DType dtype) {
  return {.dtype = dtype,
          .batch = e.SizeOf(e.batch),
          .m = e.SizeOf(e.m),
          .n = e.SizeOf(e.n),
          .k = e.SizeOf(e.k),
          .transpose_a = e.a != e.batch + e.m + e.k && e.a == e.batch + e.k + e.m,
          .transpose_b = e.b != e.batch + e.k + e.n && e.b == e.batch + e.n + e.k};
}

// Runs `product` on the einsum's operands. Further inputs and outputs pass straight through.
std::unique_ptr<Kernel> WithDetours(const Einsum& e, const Gemm& gemm,
                                    const std::shared_ptr<Kernel>& product,
                                    const Context& context) {
  WorkspaceLayout layout;
  const auto detour = [&](const std::string& from, const std::string& to, bool transposed) {
    if (from == to || transposed) return Detour();
    return Detour{PrepareCopy(e.Permutation(from, to), gemm.dtype, context),
                  layout.Add<std::byte>(e.SizeOf(to) * SizeOf(gemm.dtype))};
  };
  const std::array<Detour, 2> before = {detour(e.a, e.batch + e.m + e.k, gemm.transpose_a),
                                        detour(e.b, e.batch + e.k + e.n, gemm.transpose_b)};
  const Detour after = detour(e.batch + e.m + e.n, e.c, false);
  const auto inner = layout.Add<std::byte>(product->WorkspaceBytes());
  const bool swapped = e.swapped;
  return MakeKernel(layout.bytes(), [=](Inputs given, Outputs outputs, void* workspace) {
    std::array<const void*, kMostInputs> factors = {};
    std::ranges::copy(given, factors.begin());
    if (swapped) std::swap(factors[0], factors[1]);
    for (size_t i = 0; i < before.size(); ++i) {
      if (before[i].copy == nullptr) continue;
      before[i].Copy(factors[i], before[i].slot.In(workspace));
      factors[i] = before[i].slot.In(workspace);
    }
    const Inputs inputs(factors.data(), given.size());
    if (after.copy == nullptr) return product->Run(inputs, outputs, inner.In(workspace));
    void* const result = after.slot.In(workspace);
    product->Run(inputs, {&result, 1}, inner.In(workspace));
    after.Copy(result, outputs[0]);
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareMatMul(const Call& call, const Context& context) {
  const DType dtype = call.inputs[0].dtype;
  const Einsum e(call);
  const Gemm gemm = GemmOf(e, dtype);
  if (IsFloat(dtype) && !OneDnnServes(dtype)) {
    if (!IsWidenedInPieces(gemm)) return PrepareWidened(PrepareMatMul, call, context);
    return WithDetours(
        e, gemm, PrepareWidenedGemm(gemm, dtype, /*has_addend=*/false, context.threads), context);
  }
  return WithDetours(e, gemm,
                     dtype == DType::kFloat32 ? PrepareBlockedGemm(gemm, {}, context.threads)
                     : IsFloat(dtype)         ? PrepareGemm(gemm, context)
                                              : PrepareIntegerGemm(gemm, context.threads),
                     context);
}

// Only a product that writes f32 where it belongs has an epilogue.
std::unique_ptr<Kernel> PrepareFusedMatMul(const Call& call, const Context& context) {
  const Einsum e(call);
  const Gemm gemm = GemmOf(e, call.inputs[0].dtype);
  const std::optional<ScalarOp> activation = ScalarOpNamed(call.attributes.String("activation"));
  const Epilogue epilogue{.has_bias = call.attributes.Flag("has_bias"),
                          .has_addend = call.attributes.Flag("has_addend"),
                          .activation = activation ? simd::MapOf(*activation) : nullptr};
  if (call.outputs[0].dtype != DType::kFloat32 || e.c != e.batch + e.m + e.n ||
      (epilogue.has_bias && call.inputs[2].shape[0] != gemm.n) ||
      (call.outputs.size() > 1 && !activation)) {
    return nullptr;
  }
  if (gemm.dtype != DType::kFloat32) {
    if (OneDnnServes(gemm.dtype) || !IsWidenedInPieces(gemm) || epilogue.has_bias || activation)
      return nullptr;
    return WithDetours(
        e, gemm, PrepareWidenedGemm(gemm, DType::kFloat32, epilogue.has_addend, context.threads),
        context);
  }
  return WithDetours(e, gemm, PrepareBlockedGemm(gemm, epilogue, context.threads), context);
}

}  // namespace partita::cpu
