#include "cli/python_package.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "api/ranks.h"
#include "cli/child_process.h"

namespace partita {
namespace {

// Unlike `python -m`, it imports nothing from the current folder, which may be a stranger's model.
constexpr const char* kRunModule = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.util, runpy
if getattr(importlib.util.find_spec("partita"), "origin", None) is None:
    sys.exit(127)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
)";

int RunModule(const char* module, const std::vector<std::string>& arguments, int output,
              const std::function<void()>& meanwhile) {
  const char* chosen = std::getenv("PARTITA_PYTHON");
  std::vector<std::string> words = {chosen != nullptr ? chosen : "python3", "-c", kRunModule,
                                    module};
  words.insert(words.end(), arguments.begin(), arguments.end());
  const pid_t child = StartChild(words, {.output = output});
  meanwhile();
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return ExitStatusFrom(status);
}

}  // namespace

int RunPythonCommand(const std::vector<std::string>& arguments) {
  // Ctrl-C reaches Python too, which then removes its drafts.
  const int status = RunModule("partita", arguments, -1, [] { std::signal(SIGINT, SIG_IGN); });
  if (status != kNoSuchProgram) return status;
  throw InputError("{} needs partita's Python package; {}", arguments[0], kWhereThePackageIs);
}

std::optional<std::string> AskPython(const std::vector<std::string>& request) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot start Python");
  std::string answer;
  const int status = RunModule("partita._for_program", request, ends[1], [&] {
    close(ends[1]);
    std::array<char, 4096> part{};
    for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(read(ends[0], &part, part.size()))) > 0;)
      answer.append(part.data(), size);
    close(ends[0]);
  });
  if (status == kNoSuchProgram) return std::nullopt;
  if (status == 2) throw InputError("{}", answer);
  if (status != 0) {
    throw std::runtime_error(
        answer.empty() ? fmt::format("the Python package ended with status {}", status) : answer);
  }
  return answer;
}

}  // namespace partita
