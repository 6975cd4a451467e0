#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <string>

#include "api/train.h"

namespace partita {

// The groups of flags that several subcommands share. Each fills options that must outlive the
// parsing.
void AddJobFlags(CLI::App& command, JobOptions& job);
// `job` is for --without, which also reaches the frontend.
void AddPlanningFlags(CLI::App& command, PlanningOptions& planning, JobOptions& job);
void AddDeviceFlags(CLI::App& command, DeviceOptions& device);
// The three above, and those for running.
void AddRunFlags(CLI::App& command, RunOptions& run);
void AddDataFlags(CLI::App& command, DataFiles& data, RunOptions& run);
// `step` says which one the trace shows.
void AddTraceFlag(CLI::App& command, std::string& path, const std::string& step);
void AddJsonFlag(CLI::App& command, bool& json);

// Accepts finite numbers from `least` to `most`.
CLI::Validator Between(double least, double most);
inline constexpr double kHuge = 1e12;

// A flag that takes one of some words, in any letter case.
template <typename Target, typename Value>
CLI::Option* AddChoice(CLI::App& command, const std::string& name, Target& target,
                       const std::map<std::string, Value>& choices, const std::string& about) {
  std::vector<std::string> words;
  for (const auto& [word, value] : choices) words.push_back(word);
  return command
      .add_option_function<std::string>(
          name, [&target, choices](const std::string& word) { target = choices.at(word); }, about)
      ->transform(CLI::IsMember(words, CLI::ignore_case));
}

}  // namespace partita
