#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cost_model/operator_cost.h"
#include "cost_model/resharding.h"
#include "planner/stage/cost_table.h"
#include "planner/stage/piece.h"
#include "planner/stage/restrictions.h"
#include "planner/stage/update_costs.h"

namespace partita {

// The choices and cost tables of one mesh, for micro-batches of one size. Each is made when first
// asked for, and serves all operators and tensors of its class.
class MeshTables {
 public:
  struct Setting {
    bool fuse = true;
    bool accumulates = false;  // There are several micro-batches.
    // The compute of one micro-batch for each element of a parameter, which hides its traffic.
    double cover_seconds = 0;
  };

  MeshTables(const PieceCatalog& catalog, Resharder& resharder,
             std::shared_ptr<const Restrictions> restrictions, Setting setting);

  const Mesh& mesh() const { return resharder_.links().mesh; }
  // Strategies or shared layouts. There may be none, where a pin does not suit the mesh.
  const std::vector<Layout>& LayoutsOf(Variable variable);
  const std::vector<Sharding>& shardings() const { return shardings_; }
  const CostTable& TableOf(const TableKey& key);

  int64_t work = 0;  // See SearchSpace::Work.

 private:
  // One end of an edge, for each choice of its variable.
  struct EdgeEnd {
    std::vector<Layout> values;
    std::vector<Layout> gradients;  // Empty if none flows.
    bool saves = false;
  };

  std::vector<Layout> ListStrategies(const OperatorClass& own) const;
  std::vector<Layout> ListSharedLayouts(const TensorClass& tensor) const;
  const OperatorKind& KindOf(Variable variable) const;
  const std::vector<OperatorCost>& CostsOf(Variable variable);
  EdgeEnd EndOf(const TableKey::End& end, bool is_source, const TensorClass& tensor);
  std::vector<Cost> MakeTable(const TableKey& key);
  CostTable EdgeTable(const TableKey& key);
  Cost ParameterCost(const TensorClass& tensor, const ParameterLayouts& layouts, int gathers);
  double BucketedSeconds(const FactoredType& type, Layout from, Layout to);
  double Exposed(double seconds, double cover) const;

  const PieceCatalog& catalog_;
  Resharder& resharder_;
  const std::shared_ptr<const Restrictions> restrictions_;
  const Setting setting_;
  UpdateCosts updates_;
  std::vector<Sharding> shardings_;
  std::map<Variable, std::vector<Layout>> layouts_;
  std::map<Variable, std::vector<OperatorCost>> operator_costs_;
  std::map<TableKey, CostTable> tables_;
};

}  // namespace partita
