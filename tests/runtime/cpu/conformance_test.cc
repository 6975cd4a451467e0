#include "runtime/cpu/backend.h"
#include "tests/runtime/kernel_conformance.h"

namespace partita {
namespace {

// Three threads divide little evenly.
INSTANTIATE_TEST_SUITE_P(Cpu, KernelConformance,
                         testing::Values(BackendFactory([] { return MakeCpuBackend(3); })));

}  // namespace
}  // namespace partita
