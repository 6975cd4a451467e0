#pragma once

// What the attributes of FP8's operators mean. See docs/architecture.md.

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "ops_info/call.h"
#include "ops_info/fp8/matrix.h"

namespace partita::fp8 {

// Attributes of a MatMul: that the lowering rounds its factors to FP8; and which of them is a
// weight, if either is. A weight's blocks are square.
inline constexpr const char* kFlag = "fp8";
inline constexpr const char* kWeight = "fp8_weight";

inline bool IsWeight(const Attributes& attributes, int input) {
  return attributes.Has(kWeight) && attributes.Int(kWeight) == input;
}

// A MatMul or a FusedMatMul as one product of two matrices.
struct Factors {
  // Nothing if it is a batch of products, or if an operand's letters are in no such order.
  static std::optional<Factors> Of(const Call& product);

  std::array<Matrix, 2> matrices;
  std::array<bool, 2> transposed;  // That input lies as [terms, rows].
  bool swapped = false;            // The result's rows are those of the second input.
};

// The types of its codes and of its scales.
std::vector<TensorType> TypesOf(const Matrix& matrix);

// Of Quantize, Dequantize and FusedQuantize. The second throws InputError for bad extents.
void SetMatrix(const Matrix& matrix, Attributes& attributes);
Matrix MatrixOf(const Attributes& attributes);

// The attribute "copies" has these bits for Quantize's input, or for each result of FusedQuantize's
// formula. The outputs follow in that order, two for each copy in FP8.
enum Copy : uint8_t { kNoCopy = 0, kAsItIs = 1, kPlain = 2, kTransposed = 4 };

std::vector<TensorType> TypesOfCopies(const TensorType& value, const Matrix& matrix,
                                      int64_t copies);
// The Quantize that makes them.
Call QuantizeCall(const Matrix& matrix, int64_t copies);
Call DequantizeCall(const Matrix& matrix);

// Fp8MatMul(a, a's scales, b, b's scales, ...) is a FusedMatMul "mk,nk->mn" in all else.
struct Product {
  static constexpr int kFactorInputs = 4;

  // Throws InputError for bad extents.
  explicit Product(const Attributes& attributes);

  Matrix a, b;
};

// `product` is what `factors` describes.
Call ProductCall(const Call& product, const Factors& factors);
// The MatMul or FusedMatMul that an Fp8MatMul is, once its factors are in bf16 again.
Call WidenedCall(const OpTypes& product);

}  // namespace partita::fp8
