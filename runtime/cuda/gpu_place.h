#pragma once

namespace partita {

// Where one rank of a job runs.
struct GpuPlace {
  int ordinal = 0;            // Among the GPUs that its process sees.
  int sharers = 1;            // The ranks on that GPU, this one included.
  bool through_host = false;  // NCCL would refuse the job's ranks. It is the same on all.
  bool crosses_nodes = false;
};

}  // namespace partita
