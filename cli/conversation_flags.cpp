#include "cli/conversation_flags.h"

#include <fstream>
#include <random>

#include "cli/with_engine.h"
#include "comm/stop_signal.h"
#include "core/json_file.h"
#include "core/log.h"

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
std::optional<std::string> make_lines(const ConversationFlags& flags, ConversationOptions options,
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
    if (!flags.prompts.empty()) prompts = read_user_prompts(flags.prompts, flags.replies);
    job.prompts = prompts;
    journal = std::make_unique<Journal>(flags.data);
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

std::optional<std::vector<Conversation>> read_or_make(const ConversationFlags& flags, const Rank& rank) {
  World& world = rank.world();
  ConversationOptions options = flags.options;
  options.count = flags.count.value_or(flags.prompts.empty() ? flags.own_count : INT64_MAX);
  bool stored = !flags.data.empty() && exists(flags.data);
  world.broadcast(&stored, sizeof stored);
  if (!stored && flags.prompts.empty() && rank.worker_options().random_weights) {
    return random_conversations(options, rank.config().vocab_size);
  }

  std::optional<std::string> lines = stored ? "" : make_lines(flags, options, rank);
  if (!lines) return std::nullopt;
  world.together([&] {
    if (!stored || !world.is_leader()) return;
    log::info(fmt::format("using the replies in {}; delete it to make new ones", flags.data.string()));
    lines = read_text_file(flags.data);
  });
  const std::string text = world.broadcast(std::move(*lines));
  std::vector<Conversation> conversations;
  world.together([&] { conversations = parse_conversations(text, flags.data, rank.config().vocab_size); });
  return conversations;
}

}  // namespace

void ConversationFlags::declare(OptionTable& table) {
  table.group("Data");
  table.add("prompts", prompts,
            "JSONL with prompt, messages or turns, or a batch input (default: the model writes its own)");
  table.add("replies", replies, "The output of `batch` for --prompts, to use instead of new replies");
  table.add("data", data, "JSONL of token ids: read if it exists, else written");
  table
      .add("conversations", count,
           fmt::format("The most prompts (default: all of --prompts, else {})", own_count))
      .at_least(1);
  table.add("reply-tokens", options.reply_tokens, "The most tokens in a new reply").at_least(2);
  table.add("temperature", options.temperature, "For new replies (default: greedy)").at_least(0);
  table.add("data-seconds", options.seconds, "Stop writing replies after this time").at_least(0);
  table.add("seed", options.seed, "For the model's own prompts, and the order of the data");
}

std::optional<std::vector<Conversation>> ConversationFlags::obtain(const Rank& rank) const {
  World& world = rank.world();
  world.together([&] {
    if (!replies.empty() && prompts.empty())
      throw InputError("--replies needs the batch's input as --prompts");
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
