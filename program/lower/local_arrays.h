#pragma once

// For an operator that is lowered to many steps: parts of its buffers, and arithmetic on them.

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "ops_info/ops/scalar_functions.h"
#include "program/lower/program_builder.h"

namespace partita {

// A box of elements in one rank's buffer. Strides and the offset count elements.
struct LocalArray {
  // It starts at `offset`, and has no gaps.
  static LocalArray In(BufferId buffer, const TensorType& type, int64_t offset = 0);

  TensorType type() const { return {dtype, shape}; }
  int64_t bytes() const { return NumElements(shape) * SizeOf(dtype); }
  LocalArray Along(int dim, int64_t begin, int64_t size) const;

  BufferId buffer = kNone;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;
  int64_t offset = 0;
};

// Emits the steps. Equal calls are shared, so that they are priced and prepared once.
class LocalArrays {
 public:
  explicit LocalArrays(ProgramBuilder& builder) : builder_(builder) {}

  LocalArray New(const TensorType& type);
  LocalArray Filled(const TensorType& type, double value);
  LocalArray Scalar(double value, DType dtype);
  void Copy(const LocalArray& from, const LocalArray& to);
  // As a kernel reads it: from the start of a buffer, with no gaps. It is copied only if need be.
  LocalArray Dense(const LocalArray& array);

  // The operands broadcast, and the result has their type.
  LocalArray Apply(ScalarOp op, const std::vector<LocalArray>& operands);
  LocalArray Cast(const LocalArray& array, DType dtype);
  // It is rounded once. Of no parts, it is zeros.
  LocalArray Sum(const std::vector<LocalArray>& parts, const TensorType& type);

 private:
  // `op` must outlive this.
  LocalArray Run(std::string_view op, Attributes attributes,
                 const std::vector<LocalArray>& operands, DType result);

  ProgramBuilder& builder_;
  std::map<std::pair<double, DType>, Array> scalars_;
  std::map<std::pair<std::string_view, Shape>, std::shared_ptr<const Call>> calls_;
};

}  // namespace partita
