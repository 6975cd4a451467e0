#pragma once

namespace partita::simulator {

// How often the calling thread has called the simulated CUTLASS.
inline thread_local int cutlass_launches = 0;

}  // namespace partita::simulator
