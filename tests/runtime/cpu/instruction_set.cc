// Lets one test binary stand in for older processors: PARTITA_TEST_ISA=avx2 or sse2 hides the newer
// instruction sets from Highway. The test's rule tells oneDNN the same.

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstdlib>
#include <string_view>

namespace partita {
namespace {

class InstructionSet : public testing::Environment {
 public:
  void SetUp() override {
    const char* name = std::getenv("PARTITA_TEST_ISA");
    if (name == nullptr) return;
    // Newer targets have lower bits.
    const int64_t newest = std::string_view(name) == "avx2" ? HWY_AVX2 : HWY_SSE2;
    hwy::DisableTargets(newest - 1);
  }
};

[[maybe_unused]] const testing::Environment* const kInstalled =
    testing::AddGlobalTestEnvironment(new InstructionSet);

}  // namespace
}  // namespace partita
