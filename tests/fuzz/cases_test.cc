// Replays the fuzzers' cases: the seeds, and any input that has shown a fault.

#include <gmock/gmock.h>

#include <filesystem>

#include "io/file.h"
#include "tests/fuzz/targets.h"

namespace partita {
namespace {

TEST(FuzzCases, AreTakenOrRefusedAsTheirNamesSay) {
  for (const std::string& target : FuzzTargets()) {
    int taken = 0;
    for (const auto& file : std::filesystem::directory_iterator("tests/fuzz/cases/" + target)) {
      const std::string refusal = Fuzz(target, ReadTextFile(file.path(), 1 << 20));
      EXPECT_EQ(!refusal.empty(), file.path().filename().string().starts_with("refused_"))
          << file << " " << refusal;
      EXPECT_THAT(refusal, testing::Not(testing::HasSubstr("internal error")));
      taken += refusal.empty();
    }
    EXPECT_GT(taken, 0) << target;
  }
}

}  // namespace
}  // namespace partita
