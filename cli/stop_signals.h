#pragma once

#include <chrono>
#include <csignal>

#include "api/train.h"

namespace partita {

// Stand-ins for the first Ctrl-C and the second, which mpirun passes on to its ranks. Either ends a
// process that has no handler for it, and the first may be sent again and again.
inline constexpr int kInterruptOnce = SIGUSR2;
inline constexpr int kEndAtOnce = SIGALRM;
// `timeout` and its like pass one signal on twice: to the process, and to its group.
inline constexpr std::chrono::milliseconds kInterruptEcho(20);

// `nohup` and a shell's `&` have the process ignore a signal, so that it goes on.
bool IsIgnored(int signal);

// Has the signals that would end the process stop this run after its step instead, so that it
// saves. The ranks must outlive the run.
void StopOnSignals(const Ranks& ranks, TrainOptions& train);

}  // namespace partita
