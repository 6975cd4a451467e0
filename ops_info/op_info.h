#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/array.h"
#include "graph/strided_copy.h"
#include "ops_info/builder.h"
#include "ops_info/call.h"
#include "ops_info/signature.h"

namespace partita {

struct Formula;

// What a kernel has to do, for given local shapes.
struct Work {
  // The matrix products that it amounts to: `count` of [m,k] x [k,n].
  struct Products {
    enum class Style : uint8_t {
      kAlone,             // As a library of matrix products runs them.
      kFusedAttention,    // In turns with a softmax inside one kernel, which has its own tiling.
      kBlockedAttention,  // In turns with other kernels, which pass over their results.
      kGrouped,           // As one list, in which the data decides each `m`. It is their mean.
    };

    double count = 0;
    int64_t m = 0;
    int64_t n = 0;
    int64_t k = 0;
    Style style = Style::kAlone;
    bool in_fp8 = false;  // The factors have 8 bits, whatever the result has.
  };

  double flops = 0;
  double bytes = 0;  // Read from and written to the device's memory.
  std::optional<Products> products;
  double pass_bytes = 0;  // Moved besides, by kernels before and after the arithmetic.
};

// The bytes of all inputs and outputs, each counted once.
double OperandBytes(const OpTypes& types);

// What a gradient is written from.
struct Backward {
  Attributes attributes;
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  std::vector<Value> output_gradients;  // Empty values for outputs that the loss does not use.
  std::vector<bool> wanted;             // For each input.
};

// An operator that only moves elements says how, and needs no kernel of its own.
struct Movement {
  struct Part {
    int input = 0;
    int output = 0;
    StridedCopy copy;
  };

  bool zero_first = false;  // The parts do not cover the outputs.
  std::vector<Part> parts;
};

// How mixed precision treats a float input.
enum class Autocast : uint8_t {
  kLow,     // 16 bits.
  kFollow,  // The widest type among the operator's computed inputs that also follow.
  kHigh,    // float32.
};

// The operators of one family have the same operands, and run through the same libraries.
enum class KernelFamily : uint8_t { kOther, kProduct, kConvolution, kAttention, kExperts };

// What the least change of a float input can do.
enum class Smoothness : uint8_t {
  kSmooth,
  kKinked,   // The gradient may jump, as at a ReLU.
  kStepped,  // The value may jump, as in rounding.
};

// A small case for the tests that walk the registry.
struct Sample {
  struct Input {
    TensorType type;
    double low = -1;  // Values are uniform in [low, high]; integers include both ends.
    double high = 1;
  };

  std::vector<Input> inputs;
  Attributes attributes;
};

// What an operator means. Strategies, layouts, collectives and costs are all derived from this.
// Infos are immutable, so any thread may use them.
class OpInfo {
 public:
  virtual ~OpInfo() = default;

  // One sentence for the manual.
  virtual std::string_view Summary() const = 0;

  // 1. The outputs' types. Throws InputError, with the shapes, for inputs that make no sense.
  virtual std::vector<TensorType> Infer(const Attributes& attributes,
                                        const std::vector<TensorType>& inputs) const = 0;

  // 2. The factors, for whole operands.
  virtual Signature Factors(const OpTypes& types) const = 0;

  // 3. The gradient of each wanted input, written with other operators, in that input's type. An
  // empty value is a gradient of zero. A reduction should come last, so that a partial result can
  // stay partial until the step's end. By default, throws InputError.
  virtual std::vector<Value> Gradient(const Backward& backward) const;

  // 4. The work. By default one operation for each output element, and OperandBytes.
  virtual Work WorkOf(const OpTypes& types) const;

  // 5. The reference. The arrays have local shapes and wide types (WideOf), and the outputs come
  // zeroed. By default it follows Moves.
  virtual void Evaluate(const Call& call, const std::vector<Array>& inputs,
                        const std::vector<Array>& outputs) const;

  virtual std::vector<Sample> Samples() const = 0;

  // The rest are optional traits.

  // Whether a gradient can flow from the outputs to this float input.
  virtual bool Differentiable(int input) const { return true; }
  // This output is each rank's own scratch, in a form that its back end chooses. It is never moved,
  // reduced, stored or compared, and only the operator's own gradient may read it.
  virtual bool IsPrivate(int output) const { return false; }
  // The output is the first input's bytes, unchanged.
  virtual bool IsView() const { return false; }
  virtual std::optional<Movement> Moves(const Call& call) const { return std::nullopt; }
  // Every output element is some element of the first input.
  virtual bool SelectsFromFirstInput() const { return false; }
  // The first output may be written over this input, if the two are of one shape and type.
  virtual bool MayOverwrite(int input) const { return false; }
  virtual Autocast AutocastOf(const Attributes& attributes, int input) const {
    return Autocast::kFollow;
  }
  // If this input holds indices or labels: the count of values that they choose from.
  virtual std::optional<int64_t> IndexLimit(const OpTypes& types, int input) const {
    return std::nullopt;
  }
  virtual Smoothness SmoothnessOf() const { return Smoothness::kSmooth; }
  // Its result says how its inputs are ordered, so it must see them rounded as they are stored.
  virtual bool IsComparison() const { return false; }

  // For the cost model and the prediction of memory.

  // A family's layouts decide its workspace, and only a family may use TF32.
  virtual KernelFamily Family() const { return KernelFamily::kOther; }
  // The workspace that it needs on a GPU, if it is of no family.
  virtual int64_t GpuScratchBytes(const OpTypes& types) const { return 0; }
  // The name under which a device lists this call's speed, if that is not the operator's own.
  virtual std::optional<std::string_view> SpeedClass(const OpTypes& types) const {
    return std::nullopt;
  }

  // For fusion.

  // The call as a formula (fused/formula.h), if it does the same at each position of a shape and
  // at most sums the results. By default nothing.
  virtual std::optional<Formula> AsFormula(const Call& call) const;
  // Its formula beats its own kernel even with no neighbour to fuse with.
  virtual bool IsFasterAsFormula() const { return false; }

  // What a program's text shows of the attributes, where the operator's name says too little.
  virtual std::string Detail(const Attributes& attributes) const { return ""; }
};

// Adds an operator to the registry. Call it only from a namespace-scope initialiser:
//   const bool kRegistered = RegisterOp("Softmax", std::make_unique<SoftmaxInfo>());
bool RegisterOp(std::string name, std::unique_ptr<const OpInfo> info);

// Throws InputError for a name that is not registered.
const OpInfo& InfoOf(std::string_view op);

// In alphabetical order.
std::vector<std::string> RegisteredOps();

OpTypes TypesOf(const Graph& graph, const Node& node);

// The reference evaluation, cast at its edges: inputs and results have the call's own types.
std::vector<Array> EvaluateReference(const Call& call, const std::vector<Array>& inputs);

}  // namespace partita
