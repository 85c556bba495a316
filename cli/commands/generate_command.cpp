#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <iostream>

#include "cli/command.h"
#include "cli/commands/generate_output.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/engine_flags.h"
#include "cli/flags/sampling_flags.h"
#include "comm/watchdog.h"
#include "coordinator/api/gateway/outbox.h"
#include "coordinator/request/prepared_request.h"
#include "coordinator/request/validation.h"
#include "core/io/log.h"
#include "launch/with_engine.h"

namespace gorgon {
namespace {

// The engine in this process, or a server.
struct Source {
  Service& service;
  bool has_text = true;
  std::function<std::vector<TokenId>(const Request&)> tokenize;
};

std::vector<TokenId> parse_token_ids(const std::string& text) {
  std::vector<TokenId> tokens;
  for (const std::string& word : split_number_list(text)) parse_value(word, tokens.emplace_back());
  return tokens;
}

// Without a byte order mark or the last line's end, and with Unix line ends. Empty from a terminal.
std::string read_standard_input() {
  if (isatty(STDIN_FILENO) != 0) return {};
  log::info("reading the prompt from standard input");
  std::string text;
  for (std::string line; std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    text += line + '\n';
  }
  if (!text.empty()) text.pop_back();
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

// Keeps a prompt's start. A chat also keeps the end of its template, which opens the assistant's turn.
void cut_prompt(Request& request, size_t limit, const Source& source) {
  std::vector<TokenId> tokens = source.tokenize(request);
  if (tokens.size() <= limit) return;
  std::ptrdiff_t ending = 0;
  if (auto* chat = std::get_if<Chat>(&request.prompt)) {
    chat->back().content.clear();
    const std::vector<TokenId> frame = source.tokenize(request);
    if (frame.size() >= limit) {
      refuse(fmt::format("--max-input-length must exceed the {} tokens of the chat template", frame.size()));
    }
    ending = std::mismatch(frame.rbegin(), frame.rend(), tokens.rbegin()).first - frame.rbegin();
  }
  tokens.erase(tokens.begin() + static_cast<std::ptrdiff_t>(limit) - ending, tokens.end() - ending);
  request.prompt = std::move(tokens);
  request.sampling.add_special_tokens.reset();
}

std::optional<Outbox::Letter> next_letter(Outbox& outbox) {
  const auto promise = std::make_shared<std::promise<std::optional<Outbox::Letter>>>();
  auto future = promise->get_future();
  outbox.next([promise](std::optional<Outbox::Letter> letter) { promise->set_value(std::move(letter)); });
  return future.get();
}

class GenerateCommand : public Command {
 public:
  void declare(OptionTable& options) override {
    options.group("Prompts");
    const auto add_prompts = [&](const char* name, const char* help, const char* placeholder, auto parse) {
      options
          .add_parsed(name, help,
                      [this, parse](const std::string& text) { prompts_.emplace_back(parse(text)); })
          .value_name(placeholder)
          .arity = Option::Arity::Many;
    };
    add_prompts("prompt", "One or more texts, answered side by side (default, or -: standard input)", "TEXT",
                std::identity());
    add_prompts("prompt-token-ids", "One or more prompts such as 1,2,3", "IDS", parse_token_ids);
    options.add("chat", chat_, "Each text is a user's turn, laid out by the chat template");
    options.add("system", system_, "With --chat, the system message");
    declare_max_input_length(options, engine_);
    declare_sampling(options, sampling_);
    client_.declare(options);
    declare_engine(options, engine_, engine_flag_);
  }

  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    world.together([&] { check_flags(); });
    world.together([&] {
      if (world.is_leader()) take_standard_input();
    });
    if (client_.server.empty()) {
      const Rank rank(world, engine_);
      world.together([&] { check_sampling(sampling_, chat_, rank.config().vocab_size); });
      return with_engine(rank, [&](Engine& engine) {
        const auto tokenize = [&](const Request& request) { return prompt_tokens(request, engine.info()); };
        return generate({engine, engine.info().tokenizer != nullptr, tokenize}, invocation);
      });
    }
    ExitCode exit_code = ExitCode::Done;
    world.together([&] {
      if (!world.is_leader()) return;
      ask_server_for_tree_and_window(engine_, sampling_);
      rpc::Client client(client_.resolve());
      const auto tokenize = [&](const Request& request) { return client.tokenize(request); };
      exit_code = generate({client, client.info().has_tokenizer, tokenize}, invocation);
    });
    return exit_code;
  }

 private:
  void check_flags() const {
    if (client_.server.empty() == engine_.model.empty()) throw InputError("give either --model or --server");
    client_.refuse_unused(engine_flag_);
    if (system_ && !chat_) throw InputError("--system needs --chat");
    const auto is_text = [](const Prompt& prompt) { return std::holds_alternative<std::string>(prompt); };
    if (chat_ && !std::ranges::all_of(prompts_, is_text))
      throw InputError("--chat needs text, not token ids");
    check_sampling(sampling_, chat_);
  }

  // With nothing to read, a dash stays the prompt.
  void take_standard_input() {
    const auto dash = std::ranges::find_if(prompts_, [](const Prompt& prompt) {
      return std::holds_alternative<std::string>(prompt) && std::get<std::string>(prompt) == "-";
    });
    if (!prompts_.empty() && dash == prompts_.end()) return;
    const std::string text = read_standard_input();
    if (!text.empty()) (prompts_.empty() ? prompts_.emplace_back() : *dash) = text;
    if (prompts_.empty())
      throw InputError("give --prompt or --prompt-token-ids, or a prompt on standard input");
  }

  Request request_for(const Prompt& prompt, const Source& source) const {
    Request request{prompt, sampling_};
    if (chat_) {
      Chat& chat = request.prompt.emplace<Chat>();
      if (system_) chat.push_back({"system", *system_});
      chat.push_back({"user", std::get<std::string>(prompt)});
    }
    if (engine_.max_input_length > 0) cut_prompt(request, engine_.max_input_length, source);
    return request;
  }

  ExitCode generate(const Source& source, const Invocation& invocation) const {
    const auto start = std::chrono::steady_clock::now();
    const auto outbox = std::make_shared<Outbox>(source.service);
    for (size_t index = 0; index < prompts_.size(); ++index) {
      try {
        outbox->submit(index, request_for(prompts_[index], source), Pace::Streamed);
      } catch (const RequestError& error) {
        outbox->post_error(index, error);
      }
    }
    outbox->seal();

    std::vector<Update> results(prompts_.size());
    Transcript transcript(results.size(), sampling_.n, source.has_text);
    while (std::optional<Outbox::Letter> letter = next_letter(*outbox)) {
      append(results[letter->tag], std::move(letter->update));
      if (!invocation.json) invocation.print(transcript.advance(results));
    }
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

    if (!std::ranges::all_of(results, [](const Update& result) { return result.error.has_value(); })) {
      if (invocation.json) invocation.print(results_json(results, seconds));
      log::info(speed_summary(results, seconds));
    }
    return report_errors(results);
  }

  // A prompt that fails costs the others nothing but the exit code.
  static ExitCode report_errors(const std::vector<Update>& results) {
    ExitCode exit_code = ExitCode::Done;
    for (size_t index = 0; index < results.size(); ++index) {
      const std::optional<RequestError>& error = results[index].error;
      if (!error) continue;
      log::error(results.size() > 1 ? fmt::format("prompt {}: {}", index + 1, error->what()) : error->what());
      exit_code = static_cast<ExitCode>(exit_code_of(*error));
    }
    return exit_code;
  }

  EngineFlags engine_;
  std::string engine_flag_;  // The first that changed it.
  ClientFlags client_;
  SamplingParams sampling_;
  std::vector<Prompt> prompts_;
  bool chat_ = false;
  std::optional<std::string> system_;
};

}  // namespace

std::unique_ptr<Command> make_generate_command() { return std::make_unique<GenerateCommand>(); }

}  // namespace gorgon
