#pragma once

// Asking a job to wind down. Rank 0 decides what to do; it also hears of signals to the other ranks.
namespace gorgon {

// From here on SIGUSR1, SIGTERM and SIGINT are noted instead of ending the process. A second SIGINT
// still ends it. Every rank must call it, since launchers signal all ranks.
void catch_stop_signals();

// The latest signal noted, or 0. Poll it. SIGUSR1 never replaces a more urgent one: launchers kill about
// a second after SIGTERM.
int stop_signal();

void note_stop_signal(int signal);

}  // namespace gorgon
