#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <limits>

// Prints the nanoseconds that a call takes in the quickest of many rounds, which others' work on
// the machine has not slowed.
template <typename Call>
void PrintNanoseconds(const Call& call) {
  constexpr int kRounds = 200, kCalls = 2000;
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) call();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    least = std::min(least, taken.count() / kCalls);
  }
  std::printf("%.1f\n", least);
}
