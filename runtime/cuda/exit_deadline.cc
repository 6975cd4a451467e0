#include "runtime/cuda/exit_deadline.h"

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace partita::cuda {

std::jthread ExitAfter(std::chrono::duration<double> grace, std::string message) {
  return std::jthread([grace, message = std::move(message)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    if (stopped.wait_for(lock, stop, grace, [&] { return stop.stop_requested(); })) return;
    std::fprintf(stderr, "partita: %s\n", message.c_str());
    std::_Exit(1);
  });
}

}  // namespace partita::cuda
