#pragma once

#include <memory>
#include <span>
#include <vector>

#include "coordinator/request/prepared_request.h"

namespace gorgon {

// The bookkeeping of one request's beam search, by the rules of Transformers. It knows nothing of KV.
class BeamSearch {
 public:
  struct Continuation {
    int parent = 0;  // An index into the beams of the round before.
    TokenId token = kNoToken;
  };

  explicit BeamSearch(const PreparedRequest& prepared) : prepared_(prepared) {}

  // Takes each live beam's best next tokens; the first round has one beam, the prompt.
  // Returns the next round's beams, best first, or none if the search is over.
  std::vector<Continuation> advance(std::span<const std::vector<TokenLogprob>> next_tokens);

  // The best n finished beams, best first.
  std::vector<ChoiceUpdate> choices() const;

 private:
  // One token of a beam. Beams with a common past share its links.
  struct Link {
    int before = -1;
    TokenId token = kNoToken;
    TokenScore score;
  };

  struct Beam {
    int last_link = -1;
    double logprob = 0;
  };

  struct Finished {
    Beam beam;
    double score = 0;
  };

  struct Candidate {
    int parent = 0;
    TokenLogprob next;
    double merit = 0;
  };

  std::vector<Candidate> rank(std::span<const std::vector<TokenLogprob>> next_tokens) const;
  Beam extend(const Candidate& candidate, std::span<const TokenLogprob> alternatives);
  void finish(Beam beam);
  double score(double logprob, int length) const;
  bool is_settled() const;

  const PreparedRequest& prepared_;
  int length_ = 0;  // Of every live beam.
  std::vector<Link> links_;
  std::vector<Beam> live_{Beam{}};
  std::vector<Finished> finished_;  // Best first.
};

}  // namespace gorgon
