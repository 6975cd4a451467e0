#pragma once

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

namespace partita {

// Starts this program again under mpirun, where it runs the test MpiRank.`name`. Returns mpirun's
// exit status.
inline int LaunchMpiRanks(int ranks, std::string_view name) {
  const std::string command = fmt::format(
      "env -u XML_OUTPUT_FILE -u TEST_PREMATURE_EXIT_FILE mpirun --allow-run-as-root "
      "--oversubscribe -np {} '{}' --gtest_brief=1 --gtest_filter=MpiRank.{}",
      ranks, std::filesystem::read_symlink("/proc/self/exe").string(), name);
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace partita
