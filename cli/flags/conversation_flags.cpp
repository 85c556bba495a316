#include "cli/flags/conversation_flags.h"

namespace gorgon {

void declare_conversations(OptionTable& table, ConversationSource& source) {
  table.group("Data");
  table.add("prompts", source.prompts,
            "JSON Lines or a JSON array of prompts or chats (default: the model writes its own)");
  table.add("prompt-key", source.prompt_key, "The key that holds the prompt").value_name("NAME");
  table.add("replies", source.replies, "The output of `batch` for --prompts, to use instead of new replies");
  table.add("data", source.data, "JSONL of token ids: read if it exists, else written");
  table
      .add("conversations", source.count,
           fmt::format("The most prompts (default: all of --prompts, else {})", source.own_count))
      .at_least(1);
  table.add("reply-tokens", source.options.reply_tokens, "The most tokens in a new reply").at_least(2);
  table.add("temperature", source.options.temperature, "For new replies (default: greedy)").at_least(0);
  table.add("data-seconds", source.options.seconds, "Stop writing replies after this time").at_least(0);
  table.add("seed", source.options.seed, "For the model's own prompts, and the order of the data");
}

}  // namespace gorgon
