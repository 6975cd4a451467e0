#include "ops_info/step/head.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/equation.h"

namespace partita {
namespace {

// With fewer, the logits are no larger than a hidden layer, and sorting the rows would not pay.
constexpr int64_t kFewestClasses = 1024;

Shape ExtentsOf(const FactoredType& type) {
  Shape extents;
  for (const auto& factor : type.factors) extents.push_back(factor.extent);
  return extents;
}

class HeadMatcher {
 public:
  HeadMatcher(const StepGraph& step, OperatorId sums) : step_(step), head_{.sums = sums} {}

  std::optional<Head> Match() {
    head_.classes = AttributesOf(head_.sums).Int("classes");
    const FactoredType& type = step_.types[Input(head_.sums, 0)];
    const bool suits = head_.classes >= kFewestClasses && type.dtype != DType::kFloat64 &&
                       type.factors.back().extent == head_.classes;
    if (!suits || !MatchLoss() || !MatchLogitReaders() || !MatchMakers() || !MatchFollowers())
      return std::nullopt;
    std::ranges::sort(head_.operators);
    return head_;
  }

 private:
  bool Is(OperatorId op, std::string_view name) const {
    return op != kNone && step_.KindOf(op).node().op == name;
  }
  const Attributes& AttributesOf(OperatorId op) const { return step_.KindOf(op).node().attributes; }
  OpTypes TypesAt(OperatorId op) const {
    return TypesOf(step_.KindOf(op).graph, step_.KindOf(op).node());
  }
  TensorId Input(OperatorId op, int index) const { return step_.operators[op].inputs[index]; }
  TensorId Output(OperatorId op, int index = 0) const { return step_.operators[op].outputs[index]; }
  OperatorId Producer(TensorId t) const { return step_.uses[t].producer.op; }

  bool IsNewState(TensorId t) const {
    return std::ranges::any_of(step_.graph.updates, [&](const StateUpdate& update) {
      return step_.root[update.value] == t;
    });
  }

  // Whether the step hands it out.
  bool IsKept(TensorId t) const {
    return IsNewState(t) || std::ranges::any_of(step_.graph.outputs, [&](TensorId output) {
             return step_.root[output] == t;
           });
  }

  // kNone unless one operator alone needs the tensor, as that input.
  OperatorId OnlyReader(TensorId t, int index) const {
    const std::vector<TensorUse::Operand>& readers = step_.uses[t].readers;
    return readers.size() == 1 && readers[0].index == index && !IsKept(t) ? readers[0].op : kNone;
  }

  std::optional<double> ScalarOf(TensorId t) const {
    const Tensor& tensor = step_.tensor(t);
    if (tensor.kind != TensorKind::kConstant || tensor.value.size() != 1) return std::nullopt;
    return tensor.value.ToDoubles()[0];
  }

  // What CrossEntropy puts after the sums: log(sum_exp) - target, and 0 for the ignored label.
  bool MatchLoss() {
    const OperatorId log = OnlyReader(Output(head_.sums, 0), 0);
    head_.losses = OnlyReader(Output(head_.sums, 1), 1);
    if (!Is(log, "Log") || !Is(head_.losses, "Sub") || OnlyReader(Output(log), 0) != head_.losses)
      return false;
    const TensorId losses = Output(head_.losses);
    const OperatorId masking = OnlyReader(losses, 2);
    if (!Is(masking, ops::kWhere)) return false;
    const OperatorId test = Producer(Input(masking, 0));
    if (!Is(test, "Equal") || Input(test, 0) != Input(head_.sums, 1) || !ScalarOf(Input(test, 1)))
      return false;
    head_.ignored_label = step_.tensor(Input(test, 1)).value.values<int64_t>()[0];
    head_.operators = {head_.sums, log, head_.losses};
    return step_.uses[losses].has_gradient == step_.training && HasTheRows(losses);
  }

  bool HasTheRows(TensorId t) const {
    return ExtentsOf(step_.types[t]) == ExtentsOf(step_.types[Output(head_.sums)]);
  }

  bool MatchLogitReaders() {
    const TensorId logits = Input(head_.sums, 0);
    const OperatorId largest = Producer(Input(head_.sums, 2));
    if (IsKept(logits) || !Is(largest, ops::kReduceMax) || Input(largest, 0) != logits ||
        OnlyReader(Output(largest), 2) != head_.sums) {
      return false;
    }
    head_.operators.push_back(largest);
    head_.logit_readers = {{largest, 0}, {head_.sums, 0}};
    for (const auto [reader, index] : step_.uses[logits].readers) {
      if (reader == largest || reader == head_.sums) continue;
      if (step_.training || head_.top != kNone || !PicksTheLikeliest(reader)) return false;
      head_.operators.push_back(head_.top = reader);
    }
    return true;
  }

  bool PicksTheLikeliest(OperatorId op) const {
    if (!Is(op, ops::kTopIndices) || op < head_.losses) return false;
    const OpTypes types = TypesAt(op);
    return types.attributes.Int("k") == 1 && types.attributes.Flag("largest") &&
           types.attributes.Int("axis") + 1 == std::ssize(types.inputs[0].shape) &&
           HasTheRows(Output(op));
  }

  // Walks back from the logits to their product.
  bool MatchMakers() {
    TensorId t = Input(head_.sums, 0);
    const Shape extents = ExtentsOf(step_.types[t]);
    while (!Is(Producer(t), ops::kMatMul)) {
      const OperatorId op = Producer(t);
      const int index = op == kNone ? kNone : TakeIn(op);
      if (index == kNone) return false;
      t = Input(op, index);
      if (OnlyReader(t, index) != op || ExtentsOf(step_.types[t]) != extents) return false;
      head_.operators.push_back(op);
      head_.logit_readers.push_back({op, index});
    }
    head_.operators.push_back(head_.product = Producer(t));
    return AccumulatorOf(step_.types[t].dtype) == DType::kFloat32 && MatchProduct();
  }

  // Returns the input that leads on to the product, or kNone if the head has no place for `op`.
  int TakeIn(OperatorId op) {
    if (Is(op, ops::kCast)) return 0;
    if (head_.bias.op != kNone) return kNone;
    Head::Squash& squash = head_.squash;
    if (Is(op, "Tanh") && !squash.cap) {
      squash = {.cap = squash.scale};
      return 0;
    }
    for (const int other : {1, 0}) {
      if (Is(op, "Add")) {
        const Shape shape = TypesAt(op).inputs[other].shape;
        if (NumElements(shape) != head_.classes || shape.back() != head_.classes) continue;
        head_.bias = {op, other};
        return 1 - other;
      }
      if (!Is(op, "Mul") && !(Is(op, "Div") && other == 1)) continue;
      if (const std::optional<double> factor = ScalarOf(Input(op, other))) {
        squash.scale *= Is(op, "Mul") ? *factor : 1 / *factor;
        return 1 - other;
      }
    }
    return kNone;
  }

  // Both operands must be matrices as they lie.
  bool MatchProduct() {
    const OpTypes types = TypesAt(head_.product);
    const Equation equation = ParseEquation(types.attributes.String("equation"));
    const std::string &input = equation.inputs[0], &weight = equation.inputs[1];
    std::string rows, terms, classes;
    for (const char letter : input) (HasLetter(weight, letter) ? terms : rows) += letter;
    for (const char letter : weight) {
      if (!HasLetter(input, letter)) classes += letter;
    }
    head_.classes_first = weight == classes + terms;
    head_.width = NumElements(types.inputs[1].shape) / head_.classes;
    return input == rows + terms && equation.output == rows + classes && classes.size() == 1 &&
           types.outputs[0].shape.back() == head_.classes && head_.width > 0 &&
           (head_.classes_first || weight == terms + classes);
  }

  bool MatchFollowers() {
    if (!step_.training) return true;
    std::set<TensorId> late = {Output(head_.losses)};
    for (OperatorId id = head_.losses + 1; id < std::ssize(step_.operators); ++id) {
      const Operator& op = step_.operators[id];
      const OperatorKind& kind = step_.KindOf(id);
      if (std::ranges::none_of(op.inputs, [&](TensorId t) { return late.contains(t); })) continue;
      for (int i = 0; i < std::ssize(op.inputs); ++i) {
        const TensorId t = op.inputs[i];
        if (step_.IsParameter(t) || (late.contains(t) && kind.SavesInput(i))) return false;
      }
      for (int i = 0; i < std::ssize(op.outputs); ++i) {
        if (kind.SavesOutput(i) || IsNewState(op.outputs[i])) return false;
        late.insert(op.outputs[i]);
      }
      head_.followers.push_back(id);
    }
    return true;
  }

  const StepGraph& step_;
  Head head_;
};

}  // namespace

bool Head::Has(OperatorId op) const { return std::ranges::binary_search(operators, op); }

bool Head::IsFollowedBy(OperatorId op) const { return std::ranges::binary_search(followers, op); }

OperatorId Head::Last() const { return followers.empty() ? operators.back() : followers.back(); }

std::optional<Head> FindHead(const StepGraph& step) {
  std::optional<Head> largest;
  int64_t most = 0;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    if (step.KindOf(op).node().op != ops::kCrossEntropySums) continue;
    const int64_t logits = NumElements(step.tensor(step.operators[op].inputs[0]).shape);
    if (logits <= most) continue;
    if (std::optional<Head> head = HeadMatcher(step, op).Match()) {
      largest = std::move(head);
      most = logits;
    }
  }
  return largest;
}

}  // namespace partita
