#include "runtime/comm/launcher.h"

#include <fmt/format.h>

#include <cstdlib>
#include <string_view>

namespace partita {
namespace {

bool IsSet(const char* variable) { return std::getenv(variable) != nullptr; }

long NumberIn(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtol(text, nullptr, 10);
}

std::string FaultUnder(std::string_view launcher, const char* count_variable) {
  const long count = NumberIn(count_variable);
  if (count < 2) return "";
  return fmt::format(
      "{} started {} processes ({}={}), and each would work alone. Start one job with `mpirun -np "
      "{} partita ...` instead. If they are meant to be separate jobs, unset {}",
      launcher, count, count_variable, count, count, count_variable);
}

std::string SlurmFault() {
  // A batch script is task 0 of its allocation, and so is the one shell of `srun --pty`.
  const bool is_later_task = NumberIn("SLURM_PROCID") > 0;
  if (!is_later_task && IsSet("SLURM_PTY_PORT")) return "";
  constexpr std::string_view kLauncher = "srun, without PMIx,";
  if (IsSet("SLURM_STEP_NUM_TASKS")) return FaultUnder(kLauncher, "SLURM_STEP_NUM_TASKS");
  return is_later_task ? FaultUnder(kLauncher, "SLURM_NTASKS") : "";
}

}  // namespace

bool StartedByMpirun() { return IsSet("OMPI_COMM_WORLD_SIZE"); }

bool StartedAsMpiRank() { return StartedByMpirun() || IsSet("PMIX_RANK"); }

std::string LauncherFault() {
  if (StartedAsMpiRank()) return "";
  const bool has_torch_rank = IsSet("RANK") || IsSet("LOCAL_RANK");
  for (const std::string& fault :
       {has_torch_rank ? FaultUnder("torchrun, or a launcher like it,", "WORLD_SIZE") : "",
        SlurmFault(), FaultUnder("a launcher that is not Open MPI's", "PMI_SIZE")}) {
    if (!fault.empty()) return fault;
  }
  return "";
}

}  // namespace partita
