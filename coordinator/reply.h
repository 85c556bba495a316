#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "coordinator/request/prepared_request.h"
#include "coordinator/text/tokenizer/detokenizer.h"

namespace gorgon {

// Completes one request's updates: adds their text, applies stop strings, finds tool calls, counts, and marks
// the last one. It goes token by token, so the result does not depend on how steps grouped the tokens.
class Reply {
 public:
  Reply(std::shared_ptr<const PreparedRequest> prepared, const Tokenizer* tokenizer);

  // Takes the scheduler's update. Adds to `stopped` each choice that a stop string ends.
  // After the last update, the caller cancels the request.
  Update finish(Update update, std::span<const int> failed_choices, std::vector<int>& stopped);

  // The last update of a request that is cut short.
  Update abort(const RequestError& error);

 private:
  struct Choice {
    std::optional<Detokenizer> detokenizer;
    std::vector<TokenId> unread;  // Tokens that may turn out to begin a stop sequence.
    std::string held;             // Text that may turn out to begin a stop string.
    std::vector<bool> hidden;     // Which of its bytes are of special tokens, that only stop strings see.
    std::optional<AnswerParser> parser;
    int length = 0;  // The tokens that were read.
    double logprob = 0;
    bool ended = false;
  };

  bool add_text(Choice& choice, ChoiceUpdate& update) const;
  bool read_tokens(Choice& choice, size_t count, std::string& text) const;
  void hold_token(Choice& choice, TokenId token) const;
  bool release_text(Choice& choice, size_t checked, std::string& text) const;
  void stamp(Update& update);

  std::shared_ptr<const PreparedRequest> prepared_;
  const Tokenizer* tokenizer_;
  std::vector<Choice> choices_;
  int open_choices_;
  bool first_ = true;
  Usage usage_;
};

}  // namespace gorgon
