#include "runtime/cuda/matmul.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "runtime/cuda/gemm.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {
namespace {

using Letters = std::string;

// An equation without its letters of extent 1, which do not affect the layout.
struct Einsum {
  explicit Einsum(const Call& call) {
    std::string equation = call.attributes.String("equation");
    std::erase(equation, ' ');
    const size_t comma = equation.find(',');
    const size_t arrow = equation.find("->");
    a = Read(equation.substr(0, comma), call.inputs[0].shape);
    b = Read(equation.substr(comma + 1, arrow - comma - 1), call.inputs[1].shape);
    c = Read(equation.substr(arrow + 2), call.outputs[0].shape);
  }

  Letters Read(const Letters& letters, const Shape& shape) {
    Letters kept;
    for (size_t d = 0; d < letters.size(); ++d) {
      extents[letters[d]] = shape[d];
      if (shape[d] > 1) kept += letters[d];
    }
    return kept;
  }

  Shape ShapeOf(const Letters& letters) const {
    Shape shape;
    for (const char letter : letters) shape.push_back(extents.at(letter));
    return shape;
  }

  int64_t SizeOf(const Letters& letters) const { return NumElements(ShapeOf(letters)); }

  StridedCopy Permutation(const Letters& from, const Letters& to) const {
    StridedCopy copy = {.extents = ShapeOf(to), .target_strides = RowMajorStrides(ShapeOf(to))};
    const Shape strides = RowMajorStrides(ShapeOf(from));
    for (const char letter : to) copy.source_strides.push_back(strides[from.find(letter)]);
    return copy;
  }

  std::map<char, int64_t> extents;
  Letters a, b, c;
};

// Those of `letters` that are in `other`, and those that are not.
Letters Among(Letters letters, const Letters& other) {
  std::erase_if(letters, [&](char letter) { return other.find(letter) == Letters::npos; });
  return letters;
}

Letters Outside(Letters letters, const Letters& other) {
  std::erase_if(letters, [&](char letter) { return other.find(letter) != Letters::npos; });
  return letters;
}

// An operand's copy in the workspace.
struct Permuted {
  UnitCopy copy;
  int64_t offset = 0;
};

class MatMul {
 public:
  MatMul(Device& device, const Call& call) : dtype_(call.outputs[0].dtype) {
    Einsum sum(call);
    const Letters batch = Among(Among(sum.c, sum.a), sum.b);
    Letters m = Outside(sum.c, sum.b);
    Letters n = Outside(sum.c, sum.a);
    if (sum.c != batch + m + n && sum.c == batch + n + m) {
      swapped_ = true;
      std::swap(sum.a, sum.b);
      std::swap(m, n);
    }
    // If the two disagree on the order of these letters, the smaller gives way.
    const Letters k = Outside(sum.SizeOf(sum.a) >= sum.SizeOf(sum.b) ? sum.a : sum.b, sum.c);
    shape_ = {.batch = sum.SizeOf(batch),
              .m = sum.SizeOf(m),
              .n = sum.SizeOf(n),
              .k = sum.SizeOf(k),
              .a_transposed = sum.a != batch + m + k && sum.a == batch + k + m,
              .b_transposed = sum.b != batch + k + n && sum.b == batch + n + k};
    if (!shape_.a_transposed) a_ = Permute(sum, sum.a, batch + m + k);
    if (!shape_.b_transposed) b_ = Permute(sum, sum.b, batch + k + n);
    c_ = Permute(sum, batch + m + n, sum.c);
    if (IsFloat(dtype_)) gemm_ = std::make_shared<Gemm>(device.Blas(), shape_, dtype_);
  }

  int64_t WorkspaceBytes() const { return copies_bytes_ + (gemm_ ? gemm_->WorkspaceBytes() : 0); }

  void operator()(const Operands& operands) const {
    auto* workspace = static_cast<std::byte*>(operands.workspace);
    const auto arranged = [&](const std::optional<Permuted>& permuted, In input) -> const void* {
      if (!permuted) return input.data;
      LaunchCopy(operands.stream, permuted->copy, input.data, workspace + permuted->offset);
      return workspace + permuted->offset;
    };
    const void* a = arranged(a_, operands.in[swapped_ ? 1 : 0]);
    const void* b = arranged(b_, operands.in[swapped_ ? 0 : 1]);
    void* c = c_ ? workspace + c_->offset : operands.out[0].data;
    if (gemm_) {
      gemm_->Run(operands.stream, a, b, c, workspace + copies_bytes_);
    } else {
      LaunchIntegerProduct(operands.stream, shape_, static_cast<const int64_t*>(a),
                           static_cast<const int64_t*>(b), static_cast<int64_t*>(c));
    }
    if (c_) LaunchCopy(operands.stream, c_->copy, c, operands.out[0].data);
  }

 private:
  std::optional<Permuted> Permute(const Einsum& sum, const Letters& from, const Letters& to) {
    if (from == to) return std::nullopt;
    const Permuted permuted = {PlanCopy(sum.Permutation(from, to), dtype_), copies_bytes_};
    copies_bytes_ += Aligned(sum.SizeOf(to) * SizeOf(dtype_));
    return permuted;
  }

  DType dtype_;
  bool swapped_ = false;
  ProductShape shape_;
  std::optional<Permuted> a_, b_, c_;
  int64_t copies_bytes_ = 0;
  std::shared_ptr<const Gemm> gemm_;
};

}  // namespace

Prepared PrepareMatMul(Device& device, const Call& call) {
  const MatMul matmul(device, call);
  return {matmul, matmul.WorkspaceBytes()};
}

}  // namespace partita::cuda
