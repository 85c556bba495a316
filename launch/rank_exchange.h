#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/collectives/peer_collectives.h"
#include "comm/problems.h"
#include "launch/rank_device.h"

// How the ranks sum, chosen by trying. Every rank makes these calls together.
namespace gorgon {

// Connecting and warming up may take this much longer than --step-timeout allows a step.
inline constexpr double kStartUpSeconds = 300;

inline constexpr const char* kBadLinkAdvice =
    "on PCIe, have ACS and the IOMMU turned off, or set NCCL_P2P_DISABLE=1";

struct RankExchange {
  std::shared_ptr<Collectives> collectives;
  std::string name;          // "peer", "nccl", "mpi", or "none" for one rank.
  std::string why_not_peer;  // If that was tried.
  bool peer_test_failed = false;
};

// Tests what it connects on GPUs, and logs the choice.
RankExchange connect_ranks(World& world, const RankDevice& device, ExchangeChoice choice,
                           const ExchangeShape& shape);

// The peers if they pass their test; else `fallback`, with the reason.
RankExchange prefer_peers(World& world, Backend& backend, const ExchangeShape& shape, PeerConnection peers,
                          RankExchange fallback);

}  // namespace gorgon
