#pragma once

#include <algorithm>
#include <vector>

namespace partita {

// Of one value or more.
inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace partita
