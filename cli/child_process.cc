#include "cli/child_process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace partita {

pid_t StartChild(const std::vector<std::string>& words, const ChildOptions& options) {
  std::vector<std::string> copies = words;
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = copies[i].data();
  const pid_t child = fork();
  if (child < 0)
    throw std::system_error(errno, std::generic_category(), "cannot start " + words[0]);
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, options.signal_when_orphaned);
  sigprocmask(SIG_SETMASK, &options.blocked, nullptr);
  if (options.output >= 0) dup2(options.output, STDOUT_FILENO);
  execvp(arguments[0], arguments.data());
  _exit(kNoSuchProgram);
}

int ExitStatusFrom(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

}  // namespace partita
