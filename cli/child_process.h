#pragma once

#include <sys/types.h>

#include <csignal>
#include <string>
#include <vector>

namespace partita {

// As a shell has it.
inline constexpr int kNoSuchProgram = 127;

struct ChildOptions {
  int output = -1;  // A descriptor to take the place of its standard output.
  sigset_t blocked{};
  int signal_when_orphaned = SIGTERM;
};

// The first word is looked for on PATH. Throws std::system_error.
pid_t StartChild(const std::vector<std::string>& words, const ChildOptions& options);

// From what waitpid gave: the exit status, or 128 plus the signal that ended it.
int ExitStatusFrom(int wait_status);

}  // namespace partita
