#pragma once

// What tests can ask of the simulated cuBLASLt and cuDNN.

namespace partita::simulator {

// Each library's algorithm of this rank is its fastest. The others lose by simulated hours.
inline constexpr int kFastestAlgorithm = 1;
inline constexpr double kSlowAlgorithmSeconds = 3600;

// Of the calling thread's latest product or convolution.
struct LibraryRun {
  int algorithm = -1;
  bool added_bias = false;
  bool activated = false;
};
inline thread_local LibraryRun latest_run;

}  // namespace partita::simulator
