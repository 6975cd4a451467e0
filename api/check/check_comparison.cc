#include "api/check/check_comparison.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <utility>

#include "ops_info/op_names.h"

namespace partita {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Sums of squares, from which an error follows.
struct Squares {
  double distance = 0;
  double truth = 0;

  double Error(double floor = 0) const {
    return distance == 0 ? 0 : std::sqrt(distance) / std::max(std::sqrt(truth), floor);
  }
  void Add(const Squares& other) {
    distance += other.distance;
    truth += other.truth;
  }
};

// Whether a gradient passes through a batch's statistics on its way to each tensor.
std::vector<bool> FindBeforeBatchNorm(const StepGraph& step) {
  std::vector<bool> before(step.types.size());
  for (const Operator& op : step.operators | std::views::reverse) {
    const Node& node = step.kinds[op.kind]->node();
    const bool passes = (node.op == ops::kBatchNorm && node.attributes.Flag("from_batch")) ||
                        std::ranges::any_of(op.outputs, [&](TensorId t) { return before[t]; });
    for (const TensorId t : op.inputs) before[t] = before[t] || passes;
  }
  return before;
}

class Comparison {
 public:
  Comparison(const Recording& truth, const Recording& tried, const Tolerances& tolerances)
      : truth_(truth),
        tried_(tried),
        step_(truth.step),
        tolerances_(tolerances),
        // The truth can follow only the first micro-batch's rounding to FP8.
        tolerance_(tried.step.fp8 && tried.is_first_of_several ? tolerances.fp8
                   : tried.precision == DType::kFloat16        ? tolerances.float16
                   : tried.precision == DType::kBFloat16       ? tolerances.bfloat16
                   : tried.precision == DType::kFloat32        ? tolerances.float32
                                                               : tolerances.float64),
        floor_(tolerances.floor.value_or(IsHalf(tried.precision) ? 1e-2 : 1e-3)) {}

  std::vector<Difference> Run() && {
    AddValues();
    AddNumber("loss", "the sum over ranks and micro-batches", truth_.loss, tried_.loss);
    AddStates();
    AddGradients();
    AddNumber("gradient norm", "the sum over ranks", truth_.gradient_norm, tried_.gradient_norm);
    return std::move(differences_);
  }

 private:
  // Leaves out what both have masked. A mask is as low as its type allows, and would drown the
  // rest of the tensor.
  Squares Measure(const Array& truth, const Array& tried, double truth_factor = 1,
                  double tried_factor = 1) const {
    const double masked = tried_.precision == DType::kFloat16 ? -6e4 : -1e8;
    const std::vector<double> truths = truth.ToDoubles();
    const std::vector<double> tries = tried.ToDoubles();
    Squares squares;
    for (size_t i = 0; i < truths.size(); ++i) {
      const double a = truths[i] * truth_factor;
      const double b = tries[i] * tried_factor;
      if (a < masked && b < masked) continue;
      if (std::isfinite(a) && std::isfinite(b)) {
        squares.Add({(a - b) * (a - b), a * a});
      } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
        squares.distance = kInfinity;
      }
    }
    return squares;
  }

  // Nothing if the other step lacks it. Its casts may also have taken the name for themselves.
  static const Array* Counterpart(const std::map<std::string, Array>& arrays,
                                  const Tensor& tensor) {
    const auto found = arrays.find(tensor.name);
    const bool alike = found != arrays.end() && found->second.shape() == tensor.shape &&
                       IsFloat(found->second.dtype()) == IsFloat(tensor.dtype);
    return alike ? &found->second : nullptr;
  }

  std::string Mention(OperatorId id) const {
    return fmt::format("{} ({})", step_.operators[id].name, step_.KindOf(id).node().op);
  }

  void AddNumber(std::string name, std::string source, double truth, double tried) {
    const Squares squares =
        Measure(Array::FromDoubles({}, {truth}), Array::FromDoubles({}, {tried}));
    differences_.emplace_back(std::move(name), std::move(source), squares.Error(), tolerance_);
  }

  static double ShareThatDiffers(const Array& truth, const Array& tried) {
    const std::vector<int64_t> truths = truth.ToInts();
    const std::vector<int64_t> tries = tried.ToInts();
    double differing = 0;
    for (size_t i = 0; i < truths.size(); ++i) differing += truths[i] != tries[i];
    return differing / truths.size();
  }

  // A result far smaller than what it is made of, such as a centred tensor's sum, is mostly
  // rounding. A sum's terms may all be rounded the same way.
  double FloorOf(OperatorId id) const {
    const Operator& op = step_.operators[id];
    double norm = 0;
    for (const TensorId t : op.inputs) norm = std::max(norm, norms_[t]);
    const double terms = IsSum(id) ? SizeOf(op.inputs[0]) / SizeOf(op.outputs[0]) : 1;
    return floor_ * norm * std::sqrt(terms);
  }
  bool IsSum(OperatorId id) const { return step_.KindOf(id).node().op == ops::kReduceSum; }
  double SizeOf(TensorId t) const { return NumElements(step_.tensor(t).shape); }

  // As a mean does its sum. The sum has been judged, against a scale that this operator lacks.
  bool OnlyScalesCancelledSum(const Operator& op) const {
    const auto is_scaled = [&](TensorId t) {
      return cancelled_[t] && SizeOf(t) == SizeOf(op.outputs[0]);
    };
    return std::ranges::any_of(op.inputs, is_scaled) &&
           std::ranges::all_of(op.inputs, [&](TensorId t) {
             const bool is_scalar = step_.IsFree(t) && SizeOf(t) == 1;
             const bool is_zero = step_.uses[t].producer.op != kNone && norms_[t] == 0;
             return is_scaled(t) || is_scalar || is_zero;
           });
  }

  void AddValues() {
    for (OperatorId id = 0; id < std::ssize(step_.operators); ++id) {
      const Operator& op = step_.operators[id];
      for (const TensorId t : op.outputs) {
        const Tensor& tensor = step_.tensor(t);
        const Array* tried = Counterpart(tried_.values, tensor);
        cancelled_[t] = IsFloat(tensor.dtype) && OnlyScalesCancelledSum(op);
        if (tried == nullptr || cancelled_[t]) continue;
        const Array& truth = truth_.values.at(tensor.name);
        Difference& difference = differences_.emplace_back(tensor.name, Mention(id) + ", forward");
        if (IsFloat(tensor.dtype)) {
          const Squares squares = Measure(truth, *tried);
          norms_[t] = std::sqrt(squares.truth);
          cancelled_[t] = IsSum(id) && norms_[t] < FloorOf(id);
          difference.error = squares.Error(FloorOf(id));
          difference.tolerance = tolerance_;
        } else {
          difference.error = ShareThatDiffers(truth, *tried);
          difference.tolerance = tolerances_.integer;
        }
      }
    }
  }

  void AddStates() {
    for (const auto& [parameter, value] : step_.graph.updates) {
      if (cancelled_[step_.root[value]]) continue;
      const std::string& name = step_.tensor(parameter).name;
      differences_.emplace_back("new value of " + name, "the update of state",
                                Measure(truth_.states.at(name), tried_.states.at(name)).Error(),
                                tolerance_);
    }
  }

  // The operators that add to a tensor's gradient, in forward order.
  std::vector<OperatorId> Contributors(TensorId t) const {
    std::vector<OperatorId> ops;
    for (const auto& [op, index] : step_.uses[t].readers) {
      if (step_.KindOf(op).input_gradients[index] != kNone && (ops.empty() || ops.back() != op))
        ops.push_back(op);
    }
    return ops;
  }

  struct Gradient {
    TensorId tensor = kNone;
    std::vector<OperatorId> contributors;
    Squares squares;
  };

  std::vector<Gradient> MeasureGradients() const {
    std::vector<Gradient> gradients;
    for (TensorId t = 0; t < std::ssize(step_.types); ++t) {
      const Tensor& tensor = step_.tensor(t);
      const Array* truth = Counterpart(truth_.gradients, tensor);
      const Array* tried = Counterpart(tried_.gradients, tensor);
      if (truth == nullptr || Contributors(t).empty()) continue;
      if (tried == nullptr && !step_.IsParameter(t)) continue;
      gradients.emplace_back(
          t, Contributors(t),
          Measure(*truth, tried != nullptr ? *tried : Array(DType::kFloat32, tensor.shape),
                  truth_.gradient_factor, tried_.gradient_factor));
    }
    std::ranges::stable_sort(gradients, std::greater(),
                             [](const Gradient& gradient) { return gradient.contributors[0]; });
    return gradients;
  }

  void AddGradients() {
    const std::vector<Gradient> gradients = MeasureGradients();
    // Parameters and activations are of different scales, so each has its own floor.
    std::map<bool, double> floors;
    for (const Gradient& gradient : gradients) {
      double& floor = floors[step_.IsParameter(gradient.tensor)];
      floor = std::max(floor, floor_ * std::sqrt(gradient.squares.truth));
    }
    const std::vector<bool> before_batch_norm = FindBeforeBatchNorm(step_);
    std::vector<const Gradient*> pooled;
    for (const Gradient& gradient : gradients) {
      const bool is_parameter = step_.IsParameter(gradient.tensor);
      if (IsHalf(tried_.precision) && is_parameter && before_batch_norm[gradient.tensor]) {
        pooled.push_back(&gradient);
      } else {
        differences_.emplace_back("gradient of " + step_.tensor(gradient.tensor).name,
                                  SourceOf(gradient), gradient.squares.Error(floors[is_parameter]),
                                  tolerance_);
      }
    }
    if (!pooled.empty()) AddTogether(pooled, floors[true]);
  }

  std::string SourceOf(const Gradient& gradient) const {
    std::vector<std::string> mentions;
    for (const OperatorId id : gradient.contributors) mentions.push_back(Mention(id));
    return fmt::format("{}, backward", fmt::join(mentions, " or "));
  }

  // BatchNorm cancels most of some gradients, but none of their rounding.
  void AddTogether(const std::vector<const Gradient*>& gradients, double floor) {
    // The truth can follow only the first micro-batch's branches.
    constexpr double kWithOwnBranches = 0.5;
    Squares together;
    for (const Gradient* gradient : gradients) together.Add(gradient->squares);
    const Gradient* furthest = std::ranges::max(
        gradients, {}, [](const Gradient* gradient) { return gradient->squares.distance; });
    differences_.emplace_back(
        "gradient of all parameters before a BatchNorm", SourceOf(*furthest), together.Error(floor),
        tolerances_.batch_norm.value_or(tried_.is_first_of_several ? kWithOwnBranches
                                                                   : tolerance_));
  }

  const Recording& truth_;
  const Recording& tried_;
  const StepGraph& step_;
  const Tolerances& tolerances_;
  const double tolerance_;
  const double floor_;
  // For each tensor, once its value has been compared.
  std::vector<double> norms_ = std::vector<double>(step_.types.size());
  std::vector<bool> cancelled_ = std::vector<bool>(step_.types.size());
  std::vector<Difference> differences_;
};

}  // namespace

std::vector<Difference> Compare(const Recording& truth, const Recording& tried,
                                const Tolerances& tolerances) {
  return Comparison(truth, tried, tolerances).Run();
}

}  // namespace partita
