#pragma once

#include <functional>
#include <vector>

namespace partita {

using Residuals = std::function<std::vector<double>(const std::vector<double>&)>;

// The point near `start` with the least sum of squared residuals, by Levenberg-Marquardt.
// Derivatives are differences over 0.01, so the unknowns should be of order 1.
std::vector<double> LeastSquares(const Residuals& residuals, std::vector<double> start);

}  // namespace partita
