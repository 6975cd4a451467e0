#pragma once

// Small questions about the nodes behind a value, from which patterns are put together.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops_info/builder.h"

namespace partita::frontend {

// A copy of a node, which stays valid while the graph grows.
struct Site {
  NodeId id = kNone;
  std::string op;
  Attributes attributes;
  std::vector<Value> inputs;
  std::vector<Value> outputs;
};

Site SiteOf(GraphBuilder& builder, NodeId id);

// The node that computes `value`; given an `op`, only if it is of that operator.
std::optional<Site> ProducerOf(Value value, std::string_view op = "");

bool IsElementwise(std::string_view op);
bool IsConstant(Value value);
int64_t SizeOf(Value value);

// What `value` is a broadcast of, or else `value` itself.
Value Unexpanded(Value value);

// The one number that a constant holds, broadcast or not.
std::optional<double> ScalarOf(Value value);

// Equality up to the rounding of a constant that an exporter wrote.
bool Near(double a, double b);
bool IsScalar(Value value, double number);

// A float value as `factor` times `base`.
struct Scaled {
  Value base;
  double factor = 1;
};
// Takes off one multiplication or division by a scalar, if there is one.
std::optional<Scaled> OuterScale(Value value);
// Takes off all of them.
Scaled AllScales(Value value);

// A run of elements along one axis, as a Slice or one output of a Split gives it.
struct Part {
  Value whole;
  int axis = 0;
  int64_t start = 0;
  int64_t count = 0;
  int64_t step = 1;
};
std::optional<Part> PartOf(Value value);

// `value` with leading dimensions of 1 added, as broadcasting does.
Value WithRank(Value value, int rank);

}  // namespace partita::frontend
