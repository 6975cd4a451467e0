#include "api/device.h"

#include <unistd.h>

#include <cstdlib>

#include "runtime/cpu/backend.h"
#include "runtime/cpu/threads.h"
#include "runtime/cuda/loader.h"
#include "runtime/reference/backend.h"

namespace partita {
namespace {

int64_t Least(const Ranks& ranks, int64_t value) { return -ranks.Largest(-value); }

Cluster FromPreset(const Ranks& ranks, std::string_view preset, int64_t memory_bytes) {
  Cluster cluster = *FindPreset(preset);
  cluster.devices = ranks.world().size();
  cluster.devices_per_node = ranks.Largest(ranks.world().local_size());
  cluster.device.memory_bytes = Least(ranks, memory_bytes);
  return cluster;
}

RunningDevice OpenCpu(const Ranks& ranks, const DeviceOptions& options, DType precision) {
  const ThreadBudget budget = DefaultThreads(ranks.world());
  const int threads = options.threads.value_or(budget.threads);
  if (const auto warning = IdleCoresWarning(budget); warning && !options.threads)
    ranks.Warn(*warning);
  RunningDevice device{nullptr, FromPreset(ranks, "cpu",
                                           sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) /
                                               ranks.world().local_size())};
  // The preset is for one core.
  const double node_threads =
      options.threads ? threads * ranks.world().local_size() : budget.node_threads;
  constexpr double kHundredths = 100;
  const double cores =
      Least(ranks, kHundredths * threads * std::min(1.0, budget.bound_cores / node_threads)) /
      kHundredths;
  for (const auto rate : {&Device::matrix_flops_16, &Device::matrix_flops_32, &Device::vector_flops,
                          &Device::memory_bandwidth, &Device::cache_bandwidth}) {
    device.cluster.device.*rate *= std::max(cores, 1 / kHundredths);
  }
  ranks.Together([&] {
    device.backend = options.make_backend           ? options.make_backend()
                     : precision == DType::kFloat64 ? MakeReferenceBackend()
                                                    : MakeCpuBackend(threads);
  });
  return device;
}

RunningDevice OpenCuda(const Ranks& ranks, const CudaProbe& probe) {
  const World& world = ranks.world();
  const int sharing = ranks.Largest((world.local_size() + probe.devices - 1) / probe.devices);
  if (sharing > 1)
    ranks.Warn(
        fmt::format("there are more ranks than GPUs, so up to {} ranks share each; that is only "
                    "good for testing",
                    sharing));
  const std::string preset = ranks.OnFirst(
      [&] { return probe.device_name.find("A100") != std::string::npos ? "a100-80gb" : "h100"; });
  RunningDevice device{nullptr, FromPreset(ranks, preset, probe.memory_bytes / sharing)};
  device.cluster.name = fmt::format("{} (priced as {})", probe.device_name, preset);
  ranks.Together([&] {
    device.backend =
        MakeCudaBackend(world.local_rank(), world.local_size(), {.timeout = world.timeout()});
  });
  return device;
}

}  // namespace

RunningDevice OpenDevice(const Ranks& ranks, const DeviceOptions& options, DType precision) {
  if (options.timeout_seconds)
    ranks.world().set_timeout(std::chrono::duration<double>(*options.timeout_seconds));
  const bool required = options.kind == DeviceOptions::Kind::kCuda;
  const bool wanted = required || (options.kind == DeviceOptions::Kind::kAuto &&
                                   precision != DType::kFloat64 && !options.make_backend);
  // Loading a kernel waits for those that run, and a pipeline's receive runs until its peer sends.
  if (wanted && ranks.world().size() > 1) setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  const CudaProbe probe = wanted ? ProbeCuda() : CudaProbe();
  ranks.Together([&] {
    if (required && precision == DType::kFloat64)
      throw InputError("--precision fp64 runs on the CPU only: leave out --device cuda");
    if (required && probe.devices == 0) throw InputError("--device cuda: {}", probe.why_none);
  });
  if (Least(ranks, probe.devices) > 0) return OpenCuda(ranks, probe);
  if (ranks.Largest(probe.devices) > 0)
    ranks.Warn("only some ranks have a GPU, so all run on CPUs");
  if (probe.has_unusable) ranks.Warn("this runs on the CPU, as " + probe.why_none);
  return OpenCpu(ranks, options, precision);
}

}  // namespace partita
