#include <gtest/gtest.h>

#include "ops_info/ops/manual/pages.h"

namespace partita {
namespace {

TEST(Manual, IsUpToDate) {
  for (const auto& [path, stored, fresh] : OperatorPages()) {
    EXPECT_TRUE(stored == fresh) << path
                                 << " is stale; run ./dev bazel run //ops_info/ops/manual:update";
  }
}

}  // namespace
}  // namespace partita
