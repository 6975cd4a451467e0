#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace partita {

class GraphBuilder;

// A tensor of a graph that is being built. It is valid while its builder is; a default one is
// empty. ops_info/ops/functions.h has the functions that combine values.
class Value {
 public:
  Value() = default;
  Value(GraphBuilder* builder, TensorId id) : builder_(builder), id_(id) {}

  explicit operator bool() const { return builder_ != nullptr; }
  GraphBuilder& builder() const { return *builder_; }
  TensorId id() const { return id_; }

  // The reference lasts only until the builder adds a tensor.
  const Tensor& tensor() const;
  DType dtype() const { return tensor().dtype; }
  Shape shape() const { return tensor().shape; }
  int rank() const { return tensor().shape.size(); }
  // A negative axis counts from the end.
  int64_t dim(int axis) const { return tensor().shape[NormalizeAxis(axis, rank())]; }

 private:
  GraphBuilder* builder_ = nullptr;
  TensorId id_ = kNone;
};

// Builds a Graph, inferring types as it goes. Not for use by two threads at once.
class GraphBuilder {
 public:
  // While it lives, new nodes are named "name/Op", inside any outer scope.
  class Scope {
   public:
    Scope(GraphBuilder& builder, std::string_view name);
    ~Scope() { builder_.prefix_.resize(outer_length_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    GraphBuilder& builder_;
    size_t outer_length_;
  };

  GraphBuilder() = default;
  // Goes on building `graph`, whose ids stay as they are.
  explicit GraphBuilder(Graph graph);
  GraphBuilder(const GraphBuilder&) = delete;
  GraphBuilder& operator=(const GraphBuilder&) = delete;

  // These two throw InputError if the name is taken.
  Value Input(std::string name, DType dtype, Shape shape);
  Value Parameter(std::string name, Shape shape, bool trainable = true,
                  DType dtype = DType::kFloat32);
  Value Constant(Array value);
  Value Scalar(double value, DType dtype);
  // The graph's one tensor of kind kRandomKey.
  Value RandomKey();

  // Adds a node and returns its outputs. Throws InputError, naming the node, for bad inputs.
  std::vector<Value> ApplyMany(std::string_view op, const std::vector<Value>& inputs,
                               Attributes attributes = {});
  // The same, for an operator with one output.
  Value Apply(std::string_view op, const std::vector<Value>& inputs, Attributes attributes = {});
  // Adds a node like `node`, of this or another graph, on new inputs; the name stays if it is free.
  std::vector<Value> ApplyLike(const Node& node, const std::vector<Value>& inputs);

  void Output(Value value);
  void Update(Value parameter, Value value);

  Value ValueOf(TensorId id) { return {this, id}; }
  // For passes that rewire nodes in place; Pruned() restores the order afterwards.
  Graph& graph() { return graph_; }
  // The graph as built, with every id unchanged.
  Graph Finish() && { return std::move(graph_); }

 private:
  Value AddTensor(Tensor tensor);
  Value AddNamedLeaf(Tensor tensor);
  std::vector<Value> AddNode(Node node, const std::vector<Value>& inputs);
  std::string UniqueName(const std::string& wanted);

  Graph graph_;
  std::string prefix_;
  std::unordered_map<std::string, int> name_uses_;  // Nodes and tensors share one set of names.
  TensorId random_key_ = kNone;
};

}  // namespace partita
