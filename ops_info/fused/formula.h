#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops_info/call.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {

// What the operator Fused computes at each position of a shape. Every value is a float32, whatever
// type it is loaded from or stored to, and a bool is 0 or 1. Values are numbered: first the inputs,
// which have the shape's rank and broadcast to it, and then the instructions.
struct Formula {
  static constexpr int kMostDims = 6;
  static constexpr int kMostInputs = 16;
  static constexpr int kMostInstructions = 48;
  static constexpr int kMostResults = 8;

  struct Instruction {
    enum class Kind : uint8_t { kScalar, kWhere, kCopy, kConstant, kDropout };

    Kind kind = Kind::kScalar;
    std::vector<int> operands;
    ScalarOp op = ScalarOp::kAdd;
    double constant = 0;
  };

  struct Result {
    int value = 0;  // An instruction's.
    DType dtype = DType::kFloat32;
    bool summed = false;  // Over all dimensions but the last, to a vector.
  };

  // The mask of the dropout instructions. The random key is one more input, after the others.
  struct Dropout {
    double rate = 0;
    int64_t stream = 0;
    int64_t first = 0;
    int64_t run = 1;  // So many neighbouring positions are neighbours in the whole tensor too.
    int64_t run_pitch = 0;
    int64_t batch_pitch = 0;

    int64_t GlobalIndex(int64_t position, int64_t first_row) const {
      return first + first_row * batch_pitch + position / run * run_pitch + position % run;
    }
  };

  // Each returns the new value.
  int Add(Instruction instruction);
  int Apply(ScalarOp op, std::vector<int> operands);

  int64_t columns() const { return shape.back(); }
  int64_t rows() const;
  std::vector<TensorType> ResultTypes() const;

  Shape shape;
  int inputs = 0;
  std::vector<Instruction> instructions;
  std::vector<Result> results;
  std::optional<Dropout> dropout;
};

Attributes AttributesOf(const Formula& formula);
// Throws InputError unless the attributes hold a well-formed formula.
Formula FormulaOf(const Attributes& attributes);

Call FusedCall(const Formula& formula, std::vector<TensorType> inputs);

}  // namespace partita
