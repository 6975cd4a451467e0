#pragma once

// What GatherElements and ScatterElements share. The first input is the data and the second the
// indices, each of which replaces its own position along `axis`.

#include <optional>
#include <string>
#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/loops.h"

namespace partita {

class ElementIndexingInfo : public OpInfo {
 public:
  bool Differentiable(int input) const override { return input != 1; }

  std::optional<int64_t> IndexLimit(const OpTypes& types, int input) const override {
    if (input != 1) return std::nullopt;
    return types.inputs[0].shape[types.attributes.Int("axis")];
  }

 protected:
  static void CheckIndices(const Attributes& attributes, const TensorType& data,
                           const TensorType& indices) {
    const int axis = CheckedAxis(attributes, data);
    ExpectDType(indices, DType::kInt64, "the index tensor");
    ExpectRank(indices, data.shape.size(), "the index tensor");
    for (int d = 0; d < std::ssize(data.shape); ++d) {
      if (d != axis && indices.shape[d] > data.shape[d]) {
        throw InputError("the indices {} are larger than the data {} along axis {}",
                         ToString(indices.shape), ToString(data.shape), d);
      }
    }
  }

  // A signature with the data and the indices, which share the dimensions in which they agree.
  static Signature InputFactors(const OpTypes& types) {
    const Shape& data = types.inputs[0].shape;
    const Shape& indices = types.inputs[1].shape;
    Signature signature;
    signature.inputs.assign(2, AddDims(signature, data));
    for (int d = 0; d < std::ssize(data); ++d) {
      if (d != types.attributes.Int("axis") && indices[d] == data[d]) continue;
      signature.factors[d].kind = FactorKind::kWhole;
      signature.inputs[1][d] = {
          signature.Add("i" + std::to_string(d), indices[d], FactorKind::kWhole)};
    }
    return signature;
  }

  // Calls visit(offset in the indices, offset in the data) for each index that is in range.
  template <typename Visitor>
  static void ForEachIndexed(const Call& call, const Array& indices, const Visitor& visit) {
    const int axis = call.attributes.Int("axis");
    const int64_t extent = call.inputs[0].shape[axis];
    Shape strides = RowMajorStrides(call.inputs[0].shape);
    const int64_t axis_stride = std::exchange(strides[axis], 0);
    const auto values = indices.values<int64_t>();
    ForEachOffset<1>(indices.shape(), {strides}, [&](int64_t i, const auto& at) {
      const int64_t index = values[i] < 0 ? values[i] + extent : values[i];
      if (index >= 0 && index < extent) visit(i, at[0] + index * axis_stride);
    });
  }
};

}  // namespace partita
