#include "cli/stop_signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <csignal>
#include <string_view>
#include <tuple>

#include "api/world.h"
#include "cli/own_ranks.h"

namespace partita {
namespace {

// A signal's handler can reach only these.
std::atomic<bool> stop_wanted = false;
std::atomic<bool> owes_notice = false;
std::atomic<int64_t> first_interrupt_ms = -1;

void OnStopSignal(int) { stop_wanted = true; }

void OnFirstInterrupt(int) {
  constexpr std::string_view kNotice =
      "\nStopping after this step. A second Ctrl-C ends at once, and saves nothing\n";
  stop_wanted = true;
  if (owes_notice.exchange(false))
    std::ignore = write(STDERR_FILENO, kNotice.data(), kNotice.size());
}

void OnInterrupt(int signal) {
  const int64_t now_ms =
      std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
  if (int64_t first_ms = -1; first_interrupt_ms.compare_exchange_strong(first_ms, now_ms)) {
    OnFirstInterrupt(signal);
  } else if (now_ms - first_ms > kInterruptEcho.count()) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

std::string HowToStopUnderMpirun() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format(
      "To stop this run safely, send SIGUSR1 to mpirun, or run `kill -USR1 {}` on {}. After "
      "Ctrl-C, mpirun may kill the ranks before they have saved",
      getpid(), host.data());
}

}  // namespace

bool IsIgnored(int signal) {
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

void StopOnSignals(const Ranks& ranks, TrainOptions& train) {
  // Schedulers send these before they end a job.
  for (const int signal : {SIGTERM, SIGUSR1}) std::signal(signal, OnStopSignal);
  train.should_stop = [] { return stop_wanted.load(); };
  // Until then there is nothing to save, and whoever is at the terminal need not wait.
  train.on_start = [&ranks] {
    owes_notice = ranks.is_first();
    std::signal(kInterruptOnce, OnFirstInterrupt);
    if (!IsIgnored(SIGINT)) std::signal(SIGINT, OnInterrupt);
    if (!IsIgnored(SIGHUP)) std::signal(SIGHUP, OnStopSignal);
    if (StartedByMpirun() && !IsOwnRank()) ranks.Say(HowToStopUnderMpirun());
  };
}

}  // namespace partita
