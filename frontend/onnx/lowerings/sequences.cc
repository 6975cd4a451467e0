// A sequence is a list that only the importer holds, so its length and positions must be static.

#include <algorithm>

#include "frontend/onnx/lowerings/lowering.h"
#include "frontend/onnx/size_limits.h"

namespace partita::frontend {
namespace {

// A position up to `last`, counted from the end if it is negative.
int64_t PositionIn(const Values& sequence, int64_t position, int64_t last) {
  const int64_t length = sequence.size();
  if (position < -length || position > last) {
    throw InputError("position {} is outside a sequence of {}", position, length);
  }
  return position < 0 ? position + length : position;
}

Values LowerSplitToSequence(NodeContext& node) {
  const Value x = node.In(0);
  const int axis = node.Axis(0, x.rank());
  if (node.Has(1) && node.In(1).rank() > 0) return Cut(node, x, axis, node.KnownInts(1));
  const int64_t size = node.Has(1) ? node.KnownInt(1) : 1;
  if (size < 1 || x.dim(axis) / size > kMaxOnnxParts) {
    throw InputError("parts of {} do not cut shape {} into 1 to {} pieces", size,
                     ToString(x.shape()), kMaxOnnxParts);
  }
  std::vector<int64_t> sizes;
  for (int64_t rest = x.dim(axis); rest > 0; rest -= size) sizes.push_back(std::min(size, rest));
  Values parts = Cut(node, x, axis, sizes);
  if (!node.Has(1) && node.Int("keepdims", 1) == 0) {
    const Shape shape = Joined(DimsOf(x, 0, axis), DimsOf(x, axis + 1, x.rank()));
    for (Value& part : parts) part = Reshape(part, shape);
  }
  return parts;
}

Values LowerConcatFromSequence(NodeContext& node) {
  Values parts = node.Sequence(0);
  if (parts.empty()) throw InputError("its sequence is empty");
  const bool stacks = node.Int("new_axis", 0) != 0;
  const int axis = node.Axis(0, parts[0].rank() + stacks);
  for (Value& part : parts) {
    if (!stacks) continue;
    Shape shape = part.shape();
    shape.insert(shape.begin() + NormalizeAxis(axis, shape.size() + 1), 1);
    part = Reshape(part, shape);
  }
  return {Join(node, parts, axis)};
}

Values LowerSequenceAt(NodeContext& node) {
  const Values sequence = node.Sequence(0);
  return {sequence[PositionIn(sequence, node.KnownInt(1), std::ssize(sequence) - 1)]};
}

Values LowerSequenceInsert(NodeContext& node) {
  Values sequence = node.Sequence(0);
  const int64_t end = sequence.size();
  const int64_t position = node.Has(2) ? PositionIn(sequence, node.KnownInt(2), end) : end;
  sequence.insert(sequence.begin() + position, node.In(1));
  return sequence;
}

Values LowerSequenceErase(NodeContext& node) {
  Values sequence = node.Sequence(0);
  const int64_t position = node.Has(1) ? node.KnownInt(1) : -1;
  sequence.erase(sequence.begin() + PositionIn(sequence, position, std::ssize(sequence) - 1));
  return sequence;
}

}  // namespace

void AddSequenceLowerings(LoweringTable& table) {
  const auto add = [&](const std::string& op, auto lower, bool makes_sequence) {
    table[op] = {.lower = lower, .takes_empty = true, .makes_sequence = makes_sequence};
  };
  add("ConcatFromSequence", LowerConcatFromSequence, false);
  add("SequenceAt", LowerSequenceAt, false);
  add("SequenceConstruct", [](NodeContext& node) { return node.Inputs(); }, true);
  add("SequenceEmpty", [](NodeContext&) { return Values(); }, true);
  add("SequenceErase", LowerSequenceErase, true);
  add("SequenceInsert", LowerSequenceInsert, true);
  add(
      "SequenceLength",
      [](NodeContext& node) {
        return Values{node.IntConstant({}, {std::ssize(node.Sequence(0))})};
      },
      false);
  add("SplitToSequence", LowerSplitToSequence, true);
}

}  // namespace partita::frontend
