#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "api/session.h"
#include "program/simulate/timeline.h"

namespace partita {

// A trace is JSON in Chrome's Trace Event format, which Perfetto opens. Each rank is a process
// with tracks for its schedule, its compute and its traffic, and time counts from a step's start.

// The step that the simulator predicts.
void WriteSimulatedTrace(const Job& job, const Plan& plan, const Cluster& cluster,
                         const std::string& path);

// The session's last timed step. All ranks must call it, and the first writes the file.
void WriteMeasuredTrace(const Session& session, const std::string& path);

// A step's timings as a timeline, step by step for the DetailedEntries of `most_steps`. Traffic
// lasts from its start to the end of its wait, as nothing tells when it ended before that.
Timeline MeasuredTimeline(const Program& program, std::span<const StepTiming> timings,
                          int64_t most_steps);

// One rank's events, with commas between them.
std::string TraceEvents(const Program& program, const StepGraph& graph, const Timeline& timeline);

}  // namespace partita
