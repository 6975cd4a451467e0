#pragma once

namespace partita {

// Asks Linux to let the calling thread, which works in short bursts, interrupt a busy one on its
// core as soon as it wakes. It needs no privilege, and kernels before 6.12 ignore it.
void AskForPromptWakeUps();

}  // namespace partita
