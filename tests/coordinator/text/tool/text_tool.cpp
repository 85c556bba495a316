// text_tool MODE [ARGUMENT...]: answers each JSON line of standard input with one on standard output.

#include <functional>
#include <iostream>

#include <nlohmann/json.hpp>

#include "coordinator/api/openai/body.h"
#include "coordinator/request/prepared_request.h"
#include "coordinator/request/request_json.h"
#include "coordinator/text/templates/chat_template.h"
#include "coordinator/text/tokenizer/detokenizer.h"
#include "core/io/json_file.h"
#include "core/io/report.h"
#include "launch/hub/hub.h"
#include "tools/eval/rouge.h"

namespace gorgon {
namespace {

using Answerer = std::function<void(const JsonField& question, Report& answer)>;

std::vector<TokenId> tokens_of(const JsonField& list) {
  std::vector<TokenId> tokens;
  for (const JsonField& id : list.items()) tokens.push_back(static_cast<TokenId>(id.integer(-1, INT32_MAX)));
  return tokens;
}

Answerer encoder(const Tokenizer& tokenizer) {
  return [=](const JsonField& question, Report& answer) {
    const auto tokens =
        tokenizer.encode(question["text"].text(), AddSpecial{question["special"].boolean_or(false)});
    answer.add("ids", tokens).add("text", tokenizer.decode(tokens));
  };
}

Answerer decoder(const Tokenizer& tokenizer) {
  return [=](const JsonField& question, Report& answer) {
    const SkipSpecial skip{question["skip"].boolean_or(true)};
    const auto tokens = tokens_of(question["ids"]);
    Detokenizer stream(tokenizer, tokens_of(question["prompt"]), skip);
    std::vector<std::string> chunks;
    for (const TokenId token : tokens) chunks.push_back(stream.push(token));
    chunks.push_back(stream.finish());
    answer.add("chunks", chunks).add("text", tokenizer.decode(tokens, skip));
  };
}

Answerer renderer(const ChatTemplate& layout) {
  return [=](const JsonField& question, Report& answer) {
    Chat chat;
    for (const JsonField& message : question["chat"].items()) {
      chat.push_back({message["role"].text(), message["content"].text()});
    }
    const GenerationPrompt prompt{question["generation_prompt"].boolean_or(true)};
    answer.add("text", layout.render(chat, prompt));
    answer.add("ids", layout.encode(chat, prompt, AddSpecial{question["special"].boolean_or(false)}));
  };
}

// From the text of a chat's OpenAI body to that of its prompt.
Answerer prompter(const Tokenizer& tokenizer, const ChatTemplate& layout) {
  return [=](const JsonField& question, Report& answer) {
    const nlohmann::json fields = parse_request_json(question["body"].text(), "the body");
    openai::Body body = openai::parse_body(openai::Route::ChatCompletions, fields);
    EngineInfo engine;
    engine.tokenizer = &tokenizer;
    engine.chat_template = &layout;
    answer.add("text", tokenizer.decode(prompt_tokens(std::move(body.requests[0]), engine), SkipSpecial::No));
  };
}

void answer_rouge(const JsonField& question, Report& answer) {
  std::vector<std::string> references;
  for (const JsonField& reference : question["references"].items()) references.push_back(reference.text());
  const eval::Rouge rouge = eval::score_rouge(question["prediction"].text(), references);
  answer.add("rouge1", rouge.rouge1).add("rouge2", rouge.rouge2);
  answer.add("rougeL", rouge.rouge_l).add("rougeLsum", rouge.rouge_lsum);
}

void answer_resolve(const JsonField& question, Report& answer) {
  const std::string files = question["files"].text_or("all");
  const auto wanted = files == "config"      ? hub::Files::Config
                      : files == "tokenizer" ? hub::Files::Tokenizer
                                             : hub::Files::All;
  answer.add("folder", hub::resolve(question["name"].text(), wanted).string());
}

Answerer choose(const std::vector<std::string>& arguments) {
  const std::string& mode = arguments.at(0);
  if (mode == "rouge") return answer_rouge;
  if (mode == "resolve") return answer_resolve;
  const Tokenizer tokenizer = Tokenizer::load(arguments.at(1));
  if (mode == "encode") return encoder(tokenizer);
  if (mode == "decode") return decoder(tokenizer);
  const ChatTemplate layout =
      ChatTemplate::load(arguments[1], tokenizer, arguments.size() > 2 ? arguments[2] : "");
  return mode == "prompt" ? prompter(tokenizer, layout) : renderer(layout);
}

}  // namespace
}  // namespace gorgon

int main(int argc, char** argv) try {
  const gorgon::Answerer answerer = gorgon::choose({argv + 1, argv + argc});
  for (std::string line; std::getline(std::cin, line);) {
    gorgon::Report answer;
    try {
      answerer(gorgon::JsonField::parse(line, "standard input"), answer);
    } catch (const gorgon::RequestError& error) {
      answer.add("error", error.what());
    }
    std::cout << answer.json();
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return dynamic_cast<const gorgon::InputError*>(&error) != nullptr ? 2 : 1;
}
