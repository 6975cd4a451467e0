#include "cost_model/fit/least_squares.h"

#include <Eigen/Cholesky>
#include <Eigen/Core>

namespace partita {
namespace {

constexpr double kDifference = 0.01;
constexpr double kLeastGain = 0.003;
constexpr double kMostDamping = 1e5;
constexpr int kMostRounds = 50;

Eigen::VectorXd At(const Residuals& residuals, const Eigen::VectorXd& point) {
  std::vector<double> values = residuals({point.begin(), point.end()});
  return Eigen::Map<Eigen::VectorXd>(values.data(), std::ssize(values));
}

}  // namespace

std::vector<double> LeastSquares(const Residuals& residuals, std::vector<double> start) {
  const Eigen::Index unknowns = std::ssize(start);
  Eigen::VectorXd point = Eigen::Map<Eigen::VectorXd>(start.data(), unknowns);
  Eigen::VectorXd errors = At(residuals, point);
  double damping = 1;
  for (int round = 0; round < kMostRounds; ++round) {
    Eigen::MatrixXd slopes(errors.size(), unknowns);
    for (Eigen::Index i = 0; i < unknowns; ++i) {
      Eigen::VectorXd moved = point;
      moved[i] += kDifference;
      slopes.col(i) = (At(residuals, moved) - errors) / kDifference;
    }
    const double before = errors.squaredNorm();
    while (damping < kMostDamping) {
      Eigen::MatrixXd normal = slopes.transpose().lazyProduct(slopes);
      normal.diagonal().array() += damping;
      const Eigen::VectorXd trial =
          point - normal.ldlt().solve(slopes.transpose().lazyProduct(errors));
      const Eigen::VectorXd trial_errors = At(residuals, trial);
      if (trial_errors.squaredNorm() < before) {
        point = trial;
        errors = trial_errors;
        damping /= 4;
        break;
      }
      damping *= 8;
    }
    if (errors.squaredNorm() >= before * (1 - kLeastGain)) break;
  }
  return {point.begin(), point.end()};
}

}  // namespace partita
