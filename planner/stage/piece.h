#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "ops_info/step/head.h"
#include "ops_info/step/step_graph.h"
#include "ops_info/step/strategy.h"
#include "program/plan/plan.h"

namespace partita {

// The operators from `first` up to, but without, `last`.
struct OperatorRange {
  OperatorId first = 0;
  OperatorId last = 0;

  bool Contains(OperatorId op) const { return op >= first && op < last; }
  auto operator<=>(const OperatorRange&) const = default;
};

// What a block computes again in the backward pass.
enum class BlockMode : uint8_t { kNone, kQuadratic, kNeeded, kWhole };
inline constexpr int kBlockModes = 4;

Recompute RecomputeOf(BlockMode mode, const Operator& op);

// In a head that runs in blocks of rows, the product pays for all the operators.
enum class HeadPart : uint8_t { kNone, kProduct, kCovered };

// Operators that have the same strategies at the same costs.
struct OperatorClass {
  int kind = 0;
  std::optional<Cuts> pinned;
  HeadPart head_part = HeadPart::kNone;

  auto operator<=>(const OperatorClass&) const = default;
};

// Tensors that have the same layouts at the same costs.
struct TensorClass {
  FactoredType type;
  bool has_gradient = false;
  bool is_parameter = false;
  int update = kNone;  // As in TensorUse.
  // The logits of a head that runs in blocks, or a tensor on the way to them.
  bool is_logits = false;

  auto operator<=>(const TensorClass&) const = default;
};

// One unknown of the search.
struct Variable {
  enum class Kind : uint8_t {
    kStrategy,  // Of an operator.
    kShared,    // The layout of a parameter, or of a tensor with several readers.
    kSharding,  // Of a parameter's storage, gradient and state.
    kMode,      // Of a block.
  };

  Kind kind = Kind::kStrategy;
  int of = 0;  // An operator class or a tensor class.

  auto operator<=>(const Variable&) const = default;
};

// Names a table of costs, whatever the mesh.
struct TableKey {
  enum class Kind : uint8_t {
    kOperator,  // Its compute.
    kEdge,  // Resharding a tensor from one variable's layout to another's, and its gradient back.
    kSavedOutput,  // An output that only its own operator's gradient reads.
    kSavedShared,
    kGradientSum,  // Adding `count` parts of a shared tensor's gradient.
    kEntry,        // Reducing the gradient of a tensor that came from another stage.
    kExchange,     // Adding up the gradients of a parameter that another stage holds too.
    kParameter,    // All that a parameter costs, gathered `count` times.
  };
  struct End {
    Variable variable;
    int operand = 0;

    auto operator<=>(const End&) const = default;
  };

  Kind kind = Kind::kOperator;
  End from;
  End to;
  int tensor_class = 0;
  int count = 0;

  auto operator<=>(const TableKey&) const = default;
};

struct Term {
  TableKey key;
  std::vector<int> scope;
  // For each block mode: whether the table's forward time is paid twice, and its saved bytes held.
  std::array<bool, kBlockModes> redone{};
  std::array<bool, kBlockModes> held{true, true, true, true};
  // And whether its operator's weight gradients can be put off, which recomputed ones cannot.
  std::array<bool, kBlockModes> deferrable{};

  auto operator<=>(const Term&) const = default;
};

// The unknowns and costs of a run of operators within one block. Repeated blocks have equal
// pieces, and so are solved once.
struct Piece {
  static constexpr int kModeVariable = 0;

  std::vector<Variable> variables;
  std::vector<Term> terms;
  std::vector<int> outer;  // The variables of tensors that operators outside it use too.
  bool has_quadratic = false;

  auto operator<=>(const Piece&) const = default;
};

// A piece where it stands in the graph.
struct PlacedPiece {
  int piece = 0;
  OperatorRange range;
  std::vector<int32_t> subjects;  // For each variable, its operator or tensor.
};

// Finds the pieces of one graph, and gives equal ones one number.
class PieceCatalog {
 public:
  PieceCatalog(const StepGraph& step, const std::map<OperatorId, Cuts>& pinned,
               std::optional<Head> head = std::nullopt);

  const StepGraph& step() const { return step_; }
  // That runs in blocks of rows, wherever its operators split the logits alike.
  const std::optional<Head>& head() const { return head_; }
  const OperatorClass& operator_class(int id) const { return operator_classes_[id]; }
  const TensorClass& tensor_class(int id) const { return tensor_classes_[id]; }
  int tensor_classes() const { return tensor_classes_.size(); }
  const Piece& piece(int id) const { return *pieces_[id]; }
  int ClassOfOperator(OperatorId op) const { return class_of_operator_[op]; }
  int ClassOfTensor(TensorId tensor) const { return class_of_tensor_[tensor]; }

  // The range's parts in each of its blocks.
  std::vector<const PlacedPiece*> Cover(OperatorRange range);
  // The term over a parameter's `use` and `sharding` variables.
  Term ParameterTerm(TensorId parameter, int use, int sharding) const;

 private:
  const StepGraph& step_;
  std::optional<Head> head_;
  std::vector<OperatorId> block_bounds_;
  std::vector<OperatorClass> operator_classes_;
  std::vector<TensorClass> tensor_classes_;
  std::vector<int> class_of_operator_;
  std::vector<int> class_of_tensor_;
  std::map<Piece, int> piece_ids_;
  std::vector<const Piece*> pieces_;
  std::map<OperatorRange, PlacedPiece> placed_;
};

}  // namespace partita
