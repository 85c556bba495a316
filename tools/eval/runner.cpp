#include "tools/eval/runner.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <utility>

#include "core/io/log.h"
#include "core/io/progress.h"

namespace gorgon::eval {

void Totals::add(const Usage& usage) {
  prompt_tokens += usage.prompt_tokens;
  completion_tokens += usage.completion_tokens;
  steps += usage.steps;
}

Totals& Totals::operator+=(const Totals& other) {
  samples += other.samples;
  truncated += other.truncated;
  prompt_tokens += other.prompt_tokens;
  completion_tokens += other.completion_tokens;
  steps += other.steps;
  return *this;
}

Runner::Runner(Subject subject, RunOptions options, const std::vector<Sample>& samples)
    : subject_(std::move(subject)),
      options_(std::move(options)),
      samples_(&samples),
      chat_(options_.chat.value_or(subject_.has_chat_template)),
      failures_(samples.size()) {
  if (chat_ && !subject_.has_chat_template) {
    throw InputError("--chat: the model has no chat template; give one with --chat-template");
  }
  if (!chat_ && !options_.chat) log::warn("the model has no chat template, so the prompts go as plain text");
}

std::vector<TokenId> Runner::encode(Prompt prompt, bool add_special) const {
  if (const auto* text = std::get_if<std::string>(&prompt); text != nullptr && text->empty()) return {};
  Request request{std::move(prompt), {}};
  request.sampling.add_special_tokens = add_special;
  return subject_.tokenize(request);
}

PromptTokens Runner::prompt(const PromptRow& asked, const std::string& ending, int limit) const {
  if (const auto* tokens = std::get_if<std::vector<TokenId>>(&asked.prompt)) {
    const bool is_cut = limit > 0 && std::ssize(*tokens) > limit;
    return {{tokens->begin(), is_cut ? tokens->begin() + limit : tokens->end()}, is_cut};
  }
  const auto* given = std::get_if<std::string>(&asked.prompt);
  Chat chat = given != nullptr ? Chat{{"user", *given}} : std::get<Chat>(asked.prompt);
  const bool as_chat = asked.raw ? options_.chat.value_or(false) : chat_;
  const bool add_special = options_.sampling.add_special_tokens.value_or(!as_chat);
  const std::string body = chat.back().content;
  const auto encode_with = [&](const std::string& start) {
    if (chat.back().content != start + ending) {
      chat.back().content = start + ending;
      chat.back().parts.clear();
    }
    if (as_chat) return encode(chat, add_special);
    std::string text = chat[0].content;
    for (size_t i = 1; i < chat.size(); ++i) text += "\n" + chat[i].content;
    return encode(text, add_special);
  };

  PromptTokens result{encode_with(body)};
  if (limit == 0 || std::ssize(result.tokens) <= limit) return result;
  result.was_cut = true;
  std::vector<TokenId> kept = encode(body, /*add_special=*/false);
  // Tokens may merge differently at the cut, so one round is not always enough.
  while (std::ssize(result.tokens) > limit) {
    const size_t excess = result.tokens.size() - limit;
    if (excess >= kept.size()) {
      throw RequestError(ErrorCode::InvalidArgument,
                         fmt::format("a prompt of {} tokens leaves no room for the input", limit));
    }
    kept.resize(kept.size() - excess);
    result.tokens = encode_with(subject_.decoder.decode(kept, SkipSpecial::No));
  }
  return result;
}

Request Runner::request(size_t sample, std::vector<TokenId> prompt) const {
  Request request{std::move(prompt), options_.sampling};
  request.sampling.seed = options_.sampling.seed.value_or(0) + sample;
  request.sampling.add_special_tokens.reset();
  return request;
}

double Runner::for_each_sample(const std::string& label, const std::function<void(size_t)>& work) {
  const std::vector<size_t> pending = succeeded();
  Progress progress(label, std::ssize(pending), "samples");
  std::atomic<size_t> next = 0;
  const auto run = [&](size_t sample) {
    try {
      work(sample);
    } catch (const RequestError& error) {
      if (error.code() != ErrorCode::InvalidArgument && error.code() != ErrorCode::ResourceExhausted) throw;
      failures_[sample] = error.what();
    }
  };
  const auto take_samples = [&] {
    try {
      for (size_t i = next++; i < pending.size(); i = next++) {
        run(pending[i]);
        progress.advance();
      }
    } catch (...) {
      next = pending.size();
      throw;
    }
  };

  const auto start = std::chrono::steady_clock::now();
  std::vector<std::future<void>> threads(std::min<size_t>(options_.concurrency, pending.size()));
  for (auto& thread : threads) thread = std::async(std::launch::async, take_samples);
  for (auto& thread : threads) thread.get();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (succeeded().empty()) {
    throw InputError(fmt::format("all {} samples failed; on line {}: {}", failures_.size(), samples()[0].line,
                                 failures_[0]));
  }
  return seconds.count();
}

std::vector<size_t> Runner::succeeded() const {
  std::vector<size_t> indices;
  for (size_t i = 0; i < failures_.size(); ++i) {
    if (failures_[i].empty()) indices.push_back(i);
  }
  return indices;
}

void Runner::report_failures(Verdict& verdict, bool has_threshold) const {
  std::vector<Report> failures;
  for (size_t i = 0; i < failures_.size(); ++i) {
    if (!failures_[i].empty())
      failures.emplace_back().add("line", samples()[i].line).add("error", failures_[i]);
  }
  verdict.report.add("failed", std::ssize(failures)).add("failures", failures);
  if (failures.empty()) return;
  const std::string summary = fmt::format("{} of {} samples failed", failures.size(), failures_.size());
  if (has_threshold) {
    verdict.misses.push_back(summary);
  } else {
    log::warn(summary + ", and are left out of the figures");
  }
}

}  // namespace gorgon::eval
