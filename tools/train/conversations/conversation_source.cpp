#include "tools/train/conversations/conversation_source.h"

#include <fmt/core.h>

#include <fstream>
#include <random>

#include "comm/stop_signal.h"
#include "core/io/json_file.h"
#include "core/io/log.h"
#include "launch/with_engine.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;

// The lines of a data file in the making. It bears its name only once it is whole.
class Journal {
 public:
  explicit Journal(fs::path file) : file_(std::move(file)) {
    if (file_.empty()) return;
    if (exists(partial())) {
      lines_ = read_text_file(partial());
      lines_.resize(lines_.rfind('\n') + 1);  // A kill may have cut the last line.
      resize_file(partial(), lines_.size());
    }
    stream_.open(partial(), std::ios::app);
    if (!stream_) throw InputError(fmt::format("--data: cannot write {}", partial().string()));
  }

  fs::path partial() const { return file_.string() + ".partial"; }
  const std::string& lines() const { return lines_; }

  void add(const Conversation& conversation) {
    const std::string line = conversation_line(conversation);
    lines_ += line;
    if (file_.empty() || stream_ << line << std::flush) return;
    throw std::system_error(errno, std::generic_category(), "cannot write " + partial().string());
  }

  void finish() const {
    if (file_.empty()) return;
    if (lines_.empty()) {
      remove(partial());
    } else {
      rename(partial(), file_);
    }
  }

 private:
  fs::path file_;
  std::string lines_;
  std::ofstream stream_;
};

// Made-up weights have nothing to say, and timing them needs only tokens.
std::vector<Conversation> random_conversations(const ConversationOptions& options, int vocab_size) {
  constexpr int kPromptTokens = 64;
  std::mt19937_64 random(options.seed);
  std::vector<Conversation> conversations(
      options.count, {0, std::vector<TokenId>(kPromptTokens + options.reply_tokens), kPromptTokens});
  for (Conversation& conversation : conversations) {
    for (TokenId& token : conversation.tokens) token = static_cast<TokenId>(random() % vocab_size);
  }
  return conversations;
}

// On rank 0, the lines of the data file. Nothing on any rank, if a signal stopped the work.
std::optional<std::string> make_lines(const ConversationSource& source, ConversationOptions options,
                                      const Rank& rank) {
  std::vector<UserPrompt> prompts;
  std::unique_ptr<Journal> journal;
  ConversationJob job{options,
                      {},
                      {},
                      [&](const Conversation& made) { journal->add(made); },
                      [] { return stop_signal() != 0; }};
  rank.world().together([&] {
    if (!rank.world().is_leader()) return;
    if (!source.prompts.empty())
      prompts = read_user_prompts(source.prompts, source.prompt_key, source.replies);
    job.prompts = prompts;
    journal = std::make_unique<Journal>(source.data);
    for (const Conversation& kept :
         parse_conversations(journal->lines(), journal->partial(), rank.config().vocab_size)) {
      job.done.insert(kept.index);
    }
  });
  const ExitCode outcome = with_engine(rank, *rank.start_worker(), [&](Engine& engine) {
    if (!make_conversations(engine, job)) return ExitCode::StoppedEarly;
    journal->finish();
    return ExitCode::Done;
  });
  if (outcome != ExitCode::Done) return std::nullopt;
  return journal ? journal->lines() : "";
}

std::optional<std::vector<Conversation>> read_or_make(const ConversationSource& source, const Rank& rank) {
  World& world = rank.world();
  ConversationOptions options = source.options;
  options.count = source.count.value_or(source.prompts.empty() ? source.own_count : INT64_MAX);
  bool stored = !source.data.empty() && exists(source.data);
  world.broadcast(&stored, sizeof stored);
  if (!stored && source.prompts.empty() && rank.worker_options().random_weights) {
    return random_conversations(options, rank.config().vocab_size);
  }

  std::optional<std::string> lines = stored ? "" : make_lines(source, options, rank);
  if (!lines) return std::nullopt;
  world.together([&] {
    if (!stored || !world.is_leader()) return;
    log::info(fmt::format("using the replies in {}; delete it to make new ones", source.data.string()));
    lines = read_text_file(source.data);
  });
  const std::string text = world.broadcast(std::move(*lines));
  std::vector<Conversation> conversations;
  world.together([&] { conversations = parse_conversations(text, source.data, rank.config().vocab_size); });
  return conversations;
}

}  // namespace

std::optional<std::vector<Conversation>> ConversationSource::obtain(const Rank& rank) const {
  World& world = rank.world();
  world.together([&] {
    if (!replies.empty() && prompts.empty())
      throw InputError("--replies needs the batch's input as --prompts");
    if (!prompt_key.empty() && prompts.empty()) throw InputError("--prompt-key needs --prompts");
  });
  auto conversations = read_or_make(*this, rank);
  if (!conversations) return std::nullopt;

  const int asked = rank.worker_options().max_seq_len;
  const int longest = asked > 0 ? asked : rank.config().max_positions;
  for (Conversation& conversation : *conversations)
    conversation.tokens.resize(std::min(conversation.length(), longest));
  const size_t dropped = std::erase_if(*conversations, [](const Conversation& conversation) {
    return conversation.drafting_positions().size() <= 0;
  });
  if (dropped > 0)
    log::info(fmt::format("{} replies are left out, having under 2 tokens within the context", dropped));
  world.together([&] {
    if (!conversations->empty()) return;
    throw InputError(
        fmt::format("{}there is no reply of 2 or more tokens; expected lines with prompt_token_ids and "
                    "token_ids, or more --data-seconds",
                    data.empty() ? "" : data.string() + ": "));
  });
  return conversations;
}

}  // namespace gorgon
