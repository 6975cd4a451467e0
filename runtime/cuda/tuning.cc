#include "runtime/cuda/tuning.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <optional>
#include <stdexcept>

#include "io/file.h"
#include "runtime/cuda/generated/compiler.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/movement.h"
#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/stopwatch.h"

namespace partita::cuda {
namespace {

// Anything smaller takes less time than its launch.
constexpr double kFewestMultiplications = 1 << 25;
constexpr int kRounds = 2;
constexpr int kRunsPerRound = 2;
// A later candidate must win by more than the noise.
constexpr double kMargin = 1.01;
// Zeros would draw less power than real data, and sums of this stay finite in float16.
constexpr double kScratchValue = 0.01;

std::string KeyOf(const Device& device, const Contest& contest) {
  cudaDeviceProp gpu = {};
  Check(cudaGetDeviceProperties(&gpu, device.ordinal()), "naming the GPU");
  return fmt::format("version 1: {} with {} multiprocessors, {} candidates for {}", gpu.name,
                     gpu.multiProcessorCount, contest.candidates, contest.problem);
}

// Beside the compiled kernels. Empty if the user has no cache folder.
std::filesystem::path PathOf(const std::string& key) {
  const std::filesystem::path kernels = KernelCacheFolder();
  if (kernels.empty()) return {};
  return kernels.parent_path() / "algorithms" /
         fmt::format("{:016x}", std::hash<std::string>()(key));
}

// A file has the key on one line, and the winner on the next.
std::optional<int> Recall(const std::string& key, int candidates) {
  std::ifstream file(PathOf(key));
  std::string stored_key;
  int winner = -1;
  std::getline(file, stored_key) >> winner;
  if (!file || stored_key != key || winner < 0 || winner >= candidates) return std::nullopt;
  return winner;
}

void Remember(Device& device, const std::string& key, int winner) {
  const std::filesystem::path path = PathOf(key);
  try {
    std::filesystem::create_directories(path.parent_path());
    WriteFileAtomically(path, fmt::format("{}\n{}\n", key, winner));
  } catch (const std::runtime_error&) {
    device.cache().Warn(
        "timed algorithms are not kept, so each run times them again; set XDG_CACHE_HOME to a "
        "folder that can be written");
  }
}

// Infinite for a candidate that the library turns down only when it is asked to run.
std::vector<double> SecondsOf(Device& device, const Contest& contest,
                              std::span<void* const> operands, void* workspace) {
  std::vector<int> working;
  for (int candidate = 0; candidate < contest.candidates; ++candidate) {
    try {
      contest.run(candidate, operands, workspace);  // This also loads its kernels.
      working.push_back(candidate);
    } catch (const std::runtime_error&) {
      if (working.empty() && candidate + 1 == contest.candidates) throw;
      cudaGetLastError();
    }
  }
  const std::unique_ptr<Stopwatch> stopwatch = MakeEventStopwatch(device);
  stopwatch->Mark();
  for (int round = 0; round < kRounds; ++round) {
    for (const int candidate : working) {
      for (int run = 0; run < kRunsPerRound; ++run) contest.run(candidate, operands, workspace);
      stopwatch->Mark();
    }
  }
  const std::vector<double> marks = stopwatch->Read();
  std::vector<double> seconds(contest.candidates, INFINITY);
  for (size_t i = 0; i + 1 < marks.size(); ++i) {
    double& least = seconds[working[i % working.size()]];
    least = std::min(least, marks[i + 1] - marks[i]);
  }
  return seconds;
}

// Nothing if the GPU has no room for the operands.
std::optional<int> Race(Device& device, const Contest& contest) {
  cudaStream_t stream = device.Use();
  std::vector<int64_t> offsets = {Aligned(contest.workspace_bytes)};
  for (const auto& [dtype, shape] : contest.operands) {
    offsets.push_back(offsets.back() + Aligned(NumElements(shape) * SizeOf(dtype)));
  }
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, offsets.back());
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return std::nullopt;
  }
  Check(status, "allocating memory to time algorithms in");
  const Owned<void*, cudaFree> scratch(memory);
  std::vector<void*> operands;
  for (const auto& [dtype, shape] : contest.operands) {
    operands.push_back(static_cast<std::byte*>(memory) + offsets[operands.size()]);
    LaunchFill(stream, kScratchValue, {operands.back(), dtype}, NumElements(shape));
  }
  const std::vector<double> seconds = SecondsOf(device, contest, operands, memory);
  const double enough = kMargin * std::ranges::min(seconds);
  return std::ranges::find_if(seconds, [&](double s) { return s <= enough; }) - seconds.begin();
}

}  // namespace

int Fastest(Device& device, const Contest& contest) {
  if (contest.candidates < 2 || contest.multiplications < kFewestMultiplications) return 0;
  const std::string key = KeyOf(device, contest);
  if (const std::optional<int> known = Recall(key, contest.candidates)) return *known;
  const std::optional<int> winner = Race(device, contest);
  if (winner) {
    Remember(device, key, *winner);
  } else {
    device.cache().Warn("the GPU has no room to time some algorithms in, so they go untimed");
  }
  return winner.value_or(0);
}

}  // namespace partita::cuda
