#include "planner/stage/piece.h"

#include <algorithm>
#include <utility>

#include "ops_info/fp8/description.h"
#include "ops_info/step/blocks.h"

namespace partita {
namespace {

using PerMode = std::array<bool, kBlockModes>;

template <typename Predicate>
PerMode ForModes(const Predicate& holds) {
  PerMode result{};
  for (int mode = 0; mode < kBlockModes; ++mode) result[mode] = holds(mode);
  return result;
}

template <typename T>
int Intern(T value, std::map<T, int>& ids, std::vector<T>& values) {
  const auto [entry, is_new] = ids.emplace(std::move(value), values.size());
  if (is_new) values.push_back(entry->first);
  return entry->second;
}

class PieceBuilder {
 public:
  PieceBuilder(const PieceCatalog& catalog, OperatorRange range)
      : catalog_(catalog),
        step_(catalog.step()),
        range_(range),
        reruns_(range.last - range.first) {}

  std::pair<Piece, std::vector<int32_t>> Build() {
    AddVariable({Variable::Kind::kMode}, kNone);
    for (OperatorId op = range_.first; op < range_.last; ++op) {
      AddVariable({Variable::Kind::kStrategy, catalog_.ClassOfOperator(op)}, op);
      piece_.has_quadratic |= step_.operators[op].quadratic;
    }
    for (OperatorId op = range_.last - 1; op >= range_.first; --op) {
      reruns_[op - range_.first] = ForModes([&](int mode) { return FindRerun(op, mode); });
    }
    for (OperatorId id = range_.first; id < range_.last; ++id) {
      const Operator& op = step_.operators[id];
      piece_.terms.push_back({.key = {TableKey::Kind::kOperator, EndOf({id, 0})},
                              .scope = {VariableOf(id)},
                              .redone = Reruns(id),
                              .deferrable = Deferrable(id)});
      for (int i = 0; i < std::ssize(op.inputs); ++i) AddInput({id, i}, op.inputs[i]);
      for (int i = 0; i < std::ssize(op.outputs); ++i) AddOutput({id, i}, op.outputs[i]);
    }
    return {std::move(piece_), std::move(subjects_)};
  }

 private:
  using Operand = TensorUse::Operand;

  int AddVariable(Variable variable, int32_t subject) {
    piece_.variables.push_back(variable);
    subjects_.push_back(subject);
    return piece_.variables.size() - 1;
  }

  int VariableOf(OperatorId op) const { return 1 + op - range_.first; }
  TableKey::End EndOf(Operand operand) const {
    return {piece_.variables[VariableOf(operand.op)], operand.index};
  }
  const PerMode& Reruns(OperatorId op) const { return reruns_[op - range_.first]; }
  bool Saves(Operand reader) const { return step_.KindOf(reader.op).SavesInput(reader.index); }

  bool ProducerSaves(TensorId t) const {
    const auto [op, index] = step_.uses[t].producer;
    return op != kNone && step_.KindOf(op).SavesOutput(index);
  }

  bool IsRecomputed(OperatorId op, int mode) const {
    return range_.Contains(op) &&
           RecomputeOf(static_cast<BlockMode>(mode), step_.operators[op]) != Recompute::kNone;
  }

  PerMode Deferrable(OperatorId op) const {
    return ForModes([&](int mode) { return !IsRecomputed(op, mode); });
  }

  bool IsInside(TensorId t) const {
    const TensorUse& use = step_.uses[t];
    return (use.producer.op == kNone || range_.Contains(use.producer.op)) &&
           (use.readers.empty() ||
            (range_.Contains(use.readers.front().op) && range_.Contains(use.readers.back().op)));
  }

  bool IsDropped(TensorId t, int mode) const {
    return IsRecomputed(step_.uses[t].producer.op, mode) && IsInside(t);
  }

  // Whether the backward pass wants the tensor's value. Readers' reruns must be known.
  bool IsWanted(TensorId t, int mode) const {
    return ProducerSaves(t) || std::ranges::any_of(step_.uses[t].readers, [&](Operand reader) {
             return Saves(reader) || (range_.Contains(reader.op) && Reruns(reader.op)[mode]);
           });
  }

  bool FindRerun(OperatorId op, int mode) const {
    if (static_cast<BlockMode>(mode) == BlockMode::kWhole) return true;
    return std::ranges::any_of(step_.operators[op].outputs,
                               [&](TensorId t) { return IsDropped(t, mode) && IsWanted(t, mode); });
  }

  bool IsShared(TensorId t) const {
    return step_.IsParameter(t) || step_.uses[t].readers.size() > 1 || !IsInside(t);
  }

  // The `count` of a tensor's tables of saved bytes: 1 if a copy in FP8 is kept in its place, else
  // 0. What comes from outside stays wide, since a block is recomputed from it.
  int KeptFp8Copies(TensorId t) const {
    if (!step_.fp8 || step_.uses[t].producer.op == kNone || !IsInside(t) || ProducerSaves(t))
      return 0;
    const auto needs_it_wide = [&](Operand reader) {
      return Saves(reader) && !step_.KindOf(reader.op).node().attributes.Flag(fp8::kFlag);
    };
    return std::ranges::none_of(step_.uses[t].readers, needs_it_wide) ? 1 : 0;
  }

  int SharedVariable(TensorId t) {
    const auto [entry, is_new] = shared_.try_emplace(t);
    if (!is_new) return entry->second;
    const int tensor_class = catalog_.ClassOfTensor(t);
    const int variable = entry->second = AddVariable({Variable::Kind::kShared, tensor_class}, t);
    if (!IsInside(t)) {
      piece_.outer.push_back(variable);
    } else if (step_.IsParameter(t)) {
      const int sharding = AddVariable({Variable::Kind::kSharding, tensor_class}, t);
      piece_.terms.push_back(catalog_.ParameterTerm(t, variable, sharding));
    }
    return variable;
  }

  void AddInput(Operand reader, TensorId t) {
    // The head finds the likeliest class in whatever layout the logits have.
    if (step_.IsFree(t) || (catalog_.head() && reader.op == catalog_.head()->top)) return;
    const Operand producer = step_.uses[t].producer;
    const int source = IsShared(t) ? SharedVariable(t) : VariableOf(producer.op);
    const TableKey::End from =
        IsShared(t) ? TableKey::End{piece_.variables[source]} : EndOf(producer);
    const int tensor_class = catalog_.ClassOfTensor(t);
    const auto held = [&](int mode) { return !IsDropped(t, mode); };
    const int fp8_copies = KeptFp8Copies(t);
    piece_.terms.push_back(
        {{TableKey::Kind::kEdge, from, EndOf(reader), tensor_class, Saves(reader) ? fp8_copies : 0},
         {source, VariableOf(reader.op)},
         ForModes(
             [&](int mode) { return Reruns(reader.op)[mode] || (!held(mode) && Saves(reader)); }),
         ForModes([&](int mode) {
           return held(mode) && !(IsShared(t) && IsRecomputed(reader.op, mode));
         }),
         Deferrable(reader.op)});

    const Operand first = step_.uses[t].readers[0];
    if (!IsShared(t) || step_.IsParameter(t) || first.op != reader.op ||
        first.index != reader.index || catalog_.tensor_class(tensor_class).is_logits)
      return;
    piece_.terms.push_back({{TableKey::Kind::kSavedShared, from, {}, tensor_class, fp8_copies},
                            {source},
                            {},
                            ForModes([&](int mode) { return held(mode) && IsWanted(t, mode); })});
  }

  void AddOutput(Operand producer, TensorId t) {
    const int tensor_class = catalog_.ClassOfTensor(t);
    const PerMode held = ForModes([&](int mode) { return !IsDropped(t, mode); });
    if (step_.uses[t].readers.empty() && ProducerSaves(t)) {
      piece_.terms.push_back({{TableKey::Kind::kSavedOutput, EndOf(producer), {}, tensor_class},
                              {VariableOf(producer.op)},
                              {},
                              held});
    }
    if (!IsShared(t)) return;
    const int shared = SharedVariable(t);
    const TableKey::End end{piece_.variables[shared]};
    piece_.terms.push_back({{TableKey::Kind::kEdge, EndOf(producer), end, tensor_class},
                            {VariableOf(producer.op), shared},
                            Reruns(producer.op),
                            held,
                            Deferrable(producer.op)});
    const int parts = std::ranges::count_if(step_.uses[t].readers, [&](Operand reader) {
      return step_.KindOf(reader.op).input_gradients[reader.index] != kNone;
    });
    if (parts > 1)
      piece_.terms.push_back(
          {{TableKey::Kind::kGradientSum, end, {}, tensor_class, parts}, {shared}});
  }

  const PieceCatalog& catalog_;
  const StepGraph& step_;
  const OperatorRange range_;
  std::vector<PerMode> reruns_;
  std::map<TensorId, int> shared_;
  Piece piece_;
  std::vector<int32_t> subjects_;
};

}  // namespace

Recompute RecomputeOf(BlockMode mode, const Operator& op) {
  if (mode == BlockMode::kWhole) return Recompute::kWhole;
  const bool drops = mode == BlockMode::kNeeded || (mode == BlockMode::kQuadratic && op.quadratic);
  return drops ? Recompute::kNeeded : Recompute::kNone;
}

PieceCatalog::PieceCatalog(const StepGraph& step, const std::map<OperatorId, Cuts>& pinned,
                           std::optional<Head> head)
    : step_(step),
      head_(std::move(head)),
      block_bounds_(BlockBounds(step)),
      class_of_tensor_(step.types.size(), kNone) {
  std::map<OperatorClass, int> operator_ids;
  std::map<TensorClass, int> tensor_ids;
  const std::vector<int> alike = FirstAlikeKinds(step);
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    OperatorClass own{alike[step.operators[op].kind]};
    if (pinned.contains(op)) own.pinned = pinned.at(op);
    if (head_ && head_->Has(op))
      own.head_part = op == head_->product ? HeadPart::kProduct : HeadPart::kCovered;
    class_of_operator_.push_back(Intern(std::move(own), operator_ids, operator_classes_));
  }
  for (TensorId t = 0; t < std::ssize(step.types); ++t) {
    if (step.root[t] != t || step.IsFree(t)) continue;
    const TensorUse& use = step.uses[t];
    const auto reads_it = [&](TensorUse::Operand reader) {
      return step.operators[reader.op].inputs[reader.index] == t;
    };
    const bool is_logits = head_ && std::ranges::any_of(head_->logit_readers, reads_it);
    class_of_tensor_[t] =
        Intern({step.types[t], use.has_gradient, step.IsParameter(t), use.update, is_logits},
               tensor_ids, tensor_classes_);
  }
}

std::vector<const PlacedPiece*> PieceCatalog::Cover(OperatorRange range) {
  std::vector<const PlacedPiece*> cover;
  for (OperatorId first = range.first; first < range.last;) {
    const OperatorRange part{first,
                             std::min(range.last, block_bounds_[step_.operators[first].block + 1])};
    const auto [entry, is_new] = placed_.try_emplace(part);
    if (is_new) {
      auto [piece, subjects] = PieceBuilder(*this, part).Build();
      const auto [known, is_new_piece] = piece_ids_.emplace(std::move(piece), pieces_.size());
      if (is_new_piece) pieces_.push_back(&known->first);
      entry->second = {known->second, part, std::move(subjects)};
    }
    cover.push_back(&entry->second);
    first = part.last;
  }
  return cover;
}

Term PieceCatalog::ParameterTerm(TensorId parameter, int use, int sharding) const {
  const int id = class_of_tensor_[parameter];
  bool read_forward = false, read_backward = false;
  for (const auto [op, index] : step_.uses[parameter].readers) {
    const bool runs_backward = step_.training && head_ && head_->Has(op);
    read_forward |= !runs_backward;
    read_backward |= runs_backward || step_.KindOf(op).SavesInput(index);
  }
  return {{TableKey::Kind::kParameter,
           {{Variable::Kind::kShared, id}},
           {{Variable::Kind::kSharding, id}},
           id,
           read_forward && read_backward ? 2 : 1},
          {use, sharding}};
}

}  // namespace partita
