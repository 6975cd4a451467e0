#pragma once

#include <chrono>
#include <string>
#include <thread>

namespace partita::cuda {

// Prints `message` and ends the process with status 1, unless the result ends within `grace`.
std::jthread ExitAfter(std::chrono::duration<double> grace, std::string message);

}  // namespace partita::cuda
