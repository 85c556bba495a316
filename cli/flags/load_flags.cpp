#include "cli/flags/load_flags.h"

#include <algorithm>
#include <random>

#include "cli/flags/sampling_flags.h"
#include "core/io/log.h"
#include "tools/eval/data.h"

namespace gorgon {
namespace {

constexpr int kMostRequests = 100'000'000;
constexpr int kRequestsPerClient = 4;
constexpr int kDefaultTokens = 128;
constexpr int kFewestRequests = 16;

std::vector<Prompt> read_prompts(const LoadFlags& flags) {
  eval::DataOptions source;
  source.file = flags.data;
  source.prompt_key = flags.prompt_key;
  std::vector<Prompt> prompts;
  for (eval::Sample& sample : eval::read_samples(source, eval::Task::Load)) {
    const auto* text = std::get_if<std::string>(&sample.asked.prompt);
    prompts.push_back(flags.chat && text != nullptr ? Chat{{"user", *text}} : std::move(sample.asked.prompt));
  }
  return prompts;
}

}  // namespace

void LoadFlags::declare(OptionTable& options) {
  options.group("Load");
  options.add("data", data, "Prompts, in any form that eval reads (default: random tokens)");
  options.add("prompt-key", prompt_key, "The key that holds the prompt").value_name("NAME");
  options.add("chat", chat, "Each text of --data is a user's turn");
  options.add("prompt-tokens", prompt_tokens, "The length of random prompts (default: 128)")
      .at_least(1)
      .at_most(1 << 24);
  options.add("requests", requests, "How many to send (default: the file's, or four for each client)")
      .at_least(1)
      .at_most(kMostRequests);
  options.add("concurrency", concurrency, "The most requests open at once (default: 1, or any with --rate)")
      .at_least(1)
      .at_most(kMostRequests);
  options.add("rate", rate, "Requests per second, arriving at random").at_least(1e-3);
  declare_sampling(options, sampling);
}

LoadResult LoadFlags::run(Service& service, int vocab_size) const {
  if (chat && data.empty()) throw InputError("--chat needs --data");
  if (!prompt_key.empty() && data.empty()) throw InputError("--prompt-key needs --data");
  if (prompt_tokens && !data.empty())
    throw InputError("--prompt-tokens is for random prompts, not for --data");
  const std::vector<Prompt> prompts = data.empty() ? std::vector<Prompt>() : read_prompts(*this);

  LoadShape shape;
  shape.concurrency = concurrency.value_or(rate ? 0 : 1);
  shape.requests =
      requests.value_or(prompts.empty() ? std::max(kFewestRequests, kRequestsPerClient * shape.concurrency)
                                        : static_cast<int>(prompts.size()));
  shape.rate = rate.value_or(0);
  // With the same random prompts, a second run would find them in the prefix cache.
  shape.seed = sampling.seed.value_or(std::random_device()());

  std::mt19937_64 random(shape.seed + 1);
  std::uniform_int_distribution<TokenId> any_token(0, vocab_size - 1);
  return generate_load(service, shape, [&](int index) {
    Request request{{}, sampling};
    request.sampling.max_tokens = sampling.max_tokens.value_or(kDefaultTokens);
    if (sampling.seed) request.sampling.seed = *sampling.seed + index;
    if (prompts.empty()) {
      auto& tokens = request.prompt.emplace<std::vector<TokenId>>(prompt_tokens.value_or(kDefaultTokens));
      std::ranges::generate(tokens, [&] { return any_token(random); });
      request.sampling.ignore_eos = true;
    } else {
      request.prompt = prompts[index % prompts.size()];
    }
    return request;
  });
}

ExitCode bench_server(const Invocation& invocation, const ClientFlags& client, const LoadFlags& load) {
  ExitCode exit_code = ExitCode::Done;
  invocation.world.together([&] {
    if (!invocation.world.is_leader()) return;
    rpc::Client server(client.resolve());
    const rpc::ServerInfo info = server.info();
    const LoadResult result = load.run(server, info.vocab_size);
    Report report = result.report();
    report.add("model", info.model).add("device", info.device).add("ranks", info.ranks);
    invocation.print(invocation.json ? report.json() : report.text());
    if (result.failed == 0) return;
    log::error(fmt::format("{} requests failed; the first: {}", result.failed, result.first_error));
    exit_code = ExitCode::Failed;
  });
  return exit_code;
}

}  // namespace gorgon
