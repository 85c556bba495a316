#pragma once

#include <cstdint>
#include <utility>

// Logic that must be the same on every backend is written once, as an operator of this form:
//
//   struct Example {
//     static constexpr int kThreads = 256;  // In each team on a GPU; a multiple of 32.
//     struct Scratch { ... };               // Optional. Shared within a team, uninitialized, under 48 KiB.
//     int teams() const;
//     template <class Team>
//     GORGON_SHARED void run(const Team& team, int index[, Scratch& scratch]) const;
//   };
//
// and listed in ops.h. A team is a thread block on a GPU and one thread on the CPU. Teams run in
// any order. All threads of a team must reach the same calls of sync() and reduce().
#ifdef __CUDACC__
#define GORGON_SHARED __device__ __forceinline__
#define GORGON_PRAGMA(text) _Pragma(#text)
#define GORGON_UNROLL(count) GORGON_PRAGMA(unroll count)
#else
#define GORGON_SHARED inline
#define GORGON_UNROLL(count)
#endif

namespace gorgon {

// The CPU's team, which also documents what a team offers.
struct SoloTeam {
  static constexpr int size() { return 1; }
  static constexpr int thread() { return 0; }
  static constexpr bool leads() { return true; }
  static void sync() {}

  // Combines all threads' values in a fixed order and gives the result to each. Implies sync().
  // A value is trivially copyable, and 4, 8, 12 or 16 bytes long.
  template <class Value, class Combine>
  static Value reduce(Value value, Combine /*combine*/) {
    return value;
  }

  // Returns the earlier value.
  static uint32_t atomic_add(uint32_t* target, uint32_t value) {
    return std::exchange(*target, *target + value);
  }
  static void atomic_or(uint32_t* target, uint32_t value) { *target |= value; }
};

// Deals [0, count) out to the team's threads.
template <class Team, class Body>
GORGON_SHARED void for_each(const Team& team, int count, Body body) {
  GORGON_UNROLL(4)
  for (int i = team.thread(); i < count; i += team.size()) body(i);
}

struct Sum {
  template <class Value>
  constexpr Value operator()(Value a, Value b) const {
    return a + b;
  }
};

struct Max {
  template <class Value>
  constexpr Value operator()(Value a, Value b) const {
    return b > a ? b : a;
  }
};

// Runs one of an operator's teams, with `scratch` if the operator has any.
template <class Op>
struct ScratchOf {
  struct Type {};
};

template <class Op>
requires requires { typename Op::Scratch; }
struct ScratchOf<Op> {
  using Type = typename Op::Scratch;
};

template <class Op, class Team>
GORGON_SHARED void run_team(const Op& op, const Team& team, int index,
                            typename ScratchOf<Op>::Type& scratch) {
  if constexpr (requires { typename Op::Scratch; }) {
    op.run(team, index, scratch);
  } else {
    op.run(team, index);
  }
}

}  // namespace gorgon
