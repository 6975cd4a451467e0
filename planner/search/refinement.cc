#include "planner/search/refinement.h"

#include <array>
#include <map>
#include <set>

namespace partita {
namespace {

// What each of the two axes is used for, by any operator of a kind or tensor of a class.
struct Uses {
  using ByAxis = std::array<std::set<int>, 2>;

  std::map<int, ByAxis> of_kind;
  std::map<TensorClass, ByAxis> of_class;
};

std::shared_ptr<const Uses> FindUses(const StepGraph& step, const Plan& plan, int stage) {
  auto uses = std::make_shared<Uses>();
  const auto add = [](Uses::ByAxis& known, Layout layout) {
    for (int axis = 0; axis < 2; ++axis) known[axis].insert(layout.At(axis));
  };
  const auto add_tensor = [&](TensorId t, Layout layout) {
    add(uses->of_class[{step.types[t], step.uses[t].has_gradient, step.IsParameter(t)}], layout);
  };
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    if (plan.StageOf(op) == stage)
      add(uses->of_kind[step.operators[op].kind], plan.operators[op].strategy);
  }
  for (const auto& [t, layout] : plan.layouts[stage].shared) add_tensor(t, layout);
  for (const auto& [t, layouts] : plan.layouts[stage].parameters) add_tensor(t, layouts.use);
  return uses;
}

std::shared_ptr<const Restrictions> KeepAllBut(const std::shared_ptr<const Uses>& uses, int divided,
                                               int free_axis) {
  const auto kept = [=](const auto& known, const auto& key,
                        int axis) -> std::optional<std::vector<int>> {
    const auto found = known.find(key);
    if (axis == free_axis || found == known.end()) return std::nullopt;
    const std::set<int>& old = found->second[axis <= divided ? axis : axis - 1];
    return std::vector(old.begin(), old.end());
  };
  return std::make_shared<Restrictions>(
      [=](int kind, int axis) { return kept(uses->of_kind, kind, axis); },
      [=](const TensorClass& tensor, int axis) { return kept(uses->of_class, tensor, axis); });
}

}  // namespace

std::vector<MeshOption> FinerMeshes(const StepGraph& step, const Plan& plan, int stage) {
  const Mesh& mesh = plan.devices.stages()[stage].mesh;
  std::vector<MeshOption> options;
  if (mesh.axes() != 2) return options;
  const std::shared_ptr<const Uses> uses = FindUses(step, plan, stage);
  for (int divided = 0; divided < 2; ++divided) {
    for (const Mesh& halves : MeshesOf(mesh.shape()[divided], 2)) {
      std::vector<int> shape = halves.shape();
      shape.insert(divided == 0 ? shape.end() : shape.begin(), mesh.shape()[1 - divided]);
      // The free half is the one nearer to the other axis.
      options.push_back({Mesh(shape), KeepAllBut(uses, divided, 1)});
    }
  }
  return options;
}

}  // namespace partita
