#include "data/samples.h"

#include "base/text.h"
#include "base/value_json.h"
#include "data/token_file.h"

namespace ampengine::lm {
namespace {

/// Some templates write a message's tool calls only if its content is None, and some only if the
/// arguments are a text.
Conversation in_openai_form(Conversation conversation) {
  for (Value& message : conversation.messages) {
    if (!message["tool_calls"].is_defined()) continue;
    Value::List calls = *message["tool_calls"].list();
    for (Value& call : calls) {
      Value::Dict whole = *call.dict();
      Value::Dict function = *call["function"].dict();
      set_item(function, "arguments", to_json(call["function"]["arguments"]));
      set_item(whole, "function", function);
      call = whole;
    }
    Value::Dict changed = *message.dict();
    set_item(changed, "tool_calls", calls);
    if (!message["content"].is_true()) set_item(changed, "content", nullptr);
    message = changed;
  }
  return conversation;
}

void require_calls_in(std::string_view text, const Value& message) {
  if (!message["tool_calls"].is_defined()) return;
  // The message's own words may name the tool too.
  std::string rest(text);
  for (const char* name : {"reasoning_content", "content"}) {
    const std::string* given = message[name].text();
    const std::string_view words = given != nullptr ? trimmed(*given) : "";
    const std::size_t place = rest.find(words);
    if (place != std::string::npos) rest.replace(place, words.size(), " ");
  }
  for (const Value& call : *message["tool_calls"].list()) {
    if (rest.find(*call["function"]["name"].text()) == std::string::npos)
      throw std::runtime_error(
          "it has a tool call, which the model's chat template does not write");
  }
}

/// How many of `tokens`, which are those of `text`, lie before a place in it. A token that lies
/// across the place goes with what follows.
std::size_t tokens_before(std::size_t place, std::string_view text, const Tokens& tokens,
                          const Tokenizer& tokenizer) {
  if (place == text.size()) return tokens.size();
  const Tokens before = tokenizer.encode(text.substr(0, place));
  // The last words may be cut otherwise when nothing follows, so there the bytes are counted.
  std::size_t count = common_start(tokens, before);
  for (std::size_t left = tokenizer.decode(std::span(before).subspan(count)).size();
       count < tokens.size(); ++count) {
    const std::size_t size = tokenizer.decode(std::span(tokens).subspan(count, 1)).size();
    if (size > left) break;
    left -= size;
  }
  return count;
}

/// How many tokens of `text` lie between two places. Only the text around them is encoded, so that
/// the time for a conversation grows with its length and no faster.
std::size_t tokens_between(std::size_t first, std::size_t last, std::string_view text,
                           const Tokenizer& tokenizer) {
  constexpr std::size_t kReach = 128;
  const std::size_t begin = character_start(text, first - std::min(first, kReach));
  const std::string_view near =
      text.substr(begin, last + kReach < text.size() ? character_start(text, last + kReach) - begin
                                                     : std::string_view::npos);
  const Tokens tokens = tokenizer.encode(near);
  return tokens_before(last - begin, near, tokens, tokenizer) -
         tokens_before(first - begin, near, tokens, tokenizer);
}

}  // namespace

SampleMaker::SampleMaker(TextFormat text, const DataOptions& options)
    : text_(std::move(text)), options_(&options) {
  if (!text_.tokenizer) return;
  const Tokenizer& tokenizer = *text_.tokenizer;
  end_ = tokenizer.end();
  if (options.as_undated_run && text_.chat) {
    text_.chat->date.clear();
    for (const char* name : {"bos_token", "eos_token"}) {
      if (const char* end = "<|endoftext|>"; tokenizer.encode(end).size() == 1)
        text_.chat->special_tokens.emplace(name, end);
    }
  }
  // Other programs stop at the model's stop tokens, which the tokenizer's end may not be among.
  const auto is_stop = [&](std::int32_t id) { return std::ranges::count(text_.stops, id) > 0; };
  for (const auto& [spelling, id] : tokenizer.added()) {
    if (!is_stop(id)) continue;
    stop_texts_.push_back(spelling);
    if (!options.as_undated_run && !(end_ && is_stop(*end_))) end_ = id;
  }
  if (!end_ || is_stop(*end_)) return;
  text_.stops.push_back(*end_);
  stop_texts_.push_back(tokenizer.decode({&*end_, 1}));
}

Sample SampleMaker::write(const Value& record) {
  const Record content = read_record(record, *options_);
  if (const auto* text = std::get_if<std::string>(&content))
    return {.text = *text, .counted = {{.begin = 0, .end = text->size()}}};
  if (const auto* conversation = std::get_if<Conversation>(&content))
    return write_chat(*conversation);
  const auto& [prompt, completion] = std::get<Completion>(content);
  if (!text_.chat || text_.chat->is_taught()) {
    return {.text = prompt + completion,
            .counted = {{.begin = prompt.size(), .end = prompt.size() + completion.size()}}};
  }
  return write_chat({.messages = {Value::Dict{{"role", "user"}, {"content", prompt}},
                                  Value::Dict{{"role", "assistant"}, {"content", completion}}},
                     .answers = {1}});
}

Sample SampleMaker::write_chat(const Conversation& conversation) {
  if (conversation.answers.empty())
    throw std::runtime_error("it has no message of the assistant to learn from");
  if (conversation.answers.front() == 0)
    throw std::runtime_error(
        "the assistant speaks first; put a user's or a system message before it");
  const ChatFormat& chat = text_.chat
                               ? *text_.chat
                               : text_.chat.emplace(ChatFormat::chatml(
                                     options_->as_undated_run ? nullptr : text_.tokenizer.get()));
  Sample sample;
  try {
    sample = rendered(chat, conversation);
  } catch (const std::runtime_error& first_error) {
    const auto calls = [](const Value& message) { return message["tool_calls"].is_defined(); };
    if (std::ranges::none_of(conversation.messages, calls)) throw;
    try {
      sample = rendered(chat, in_openai_form(conversation));
    } catch (const std::runtime_error&) {
      throw first_error;
    }
  }
  // A tokenizer that was made from the data has no stop token, and no other program reads it.
  if (!text_.tokenizer || text_.tokenizer->unit() != "tokens") return sample;
  const std::string& end_mark = chat.compiled(conversation.has_tools()).end_mark();
  if (options_->trains_whole_model) stop_at(end_mark);
  return options_->as_undated_run ? sample : with_stops(sample, end_mark);
}

Sample SampleMaker::rendered(const ChatFormat& chat, const Conversation& conversation) const {
  const ChatTemplate& compiled = chat.compiled(conversation.has_tools());
  if (!compiled.writes_answers() && !options_->as_undated_run)
    throw std::runtime_error("the model's chat template does not write an answer's text");
  const jinja::Output output = options_->as_undated_run
                                   ? compiled.render(chat, conversation, /*for_answer=*/false)
                                   : compiled.render_for_training(chat, conversation);
  Sample sample{.text = output.text, .counted = {}, .is_chat = true};
  for (const std::size_t i : conversation.answers) {
    const Value& message = conversation.messages[i];
    // A template may write a tool's reply as a part of the message that called the tool.
    const bool may_hold_reply =
        message["tool_calls"].is_defined() && i + 1 < conversation.messages.size() &&
        compiled.find_answer(output, conversation.messages[i + 1]).is_empty();
    jinja::Span span;
    if (!options_->as_undated_run && !may_hold_reply) span = compiled.find_answer(output, message);
    if (span.is_empty()) span = compiled.find_answer_by_prefix(chat, conversation, output.text, i);
    if (!sample.counted.empty() && span.begin < sample.counted.back().end)
      throw std::runtime_error("the model's chat template does not write the answers in order");
    require_calls_in(std::string_view(output.text).substr(span.begin, span.end - span.begin),
                     message);
    sample.counted.push_back(span);
  }
  return sample;
}

// An end mark that is one token becomes a stop token, which the saved model then lists.
void SampleMaker::stop_at(const std::string& end_mark) {
  const auto is_in_mark = [&](const std::string& stop) {
    return end_mark.find(stop) < end_mark.size();
  };
  if (std::ranges::any_of(stop_texts_, is_in_mark)) return;
  for (const auto& [spelling, id] : text_.tokenizer->added()) {
    if (!end_mark.ends_with(spelling) || trimmed(spelling).empty()) continue;
    text_.stops.insert(text_.stops.begin(), id);
    return stop_texts_.push_back(spelling);
  }
}

// Any other answer gets the end-of-text token before its end mark. Adapters cannot teach a new stop
// token: it may share its row of the frozen head with unused tokens, and PEFT would not stop there.
Sample SampleMaker::with_stops(const Sample& sample, std::string_view end_mark) const {
  const std::string_view text = sample.text;
  Sample result{.text = {}, .counted = {}, .is_chat = true};
  std::size_t copied = 0;
  for (const jinja::Span& span : sample.counted) {
    const std::string_view answer = text.substr(span.begin, span.end - span.begin);
    const std::size_t mark = span.end - (answer.ends_with(end_mark) ? end_mark.size() : 0);
    const std::size_t next = text.size() - without_leading_space(text.substr(span.end)).size();
    std::size_t end =
        SIZE_MAX;  // of the first stop token in the mark, at its end, or just after it
    for (const std::string& stop : stop_texts_) {
      const std::size_t found =
          text.substr(0, next + stop.size())
              .find(stop, answer.ends_with(stop) ? span.end - stop.size() : mark);
      if (found != std::string_view::npos) end = std::min(end, found + stop.size());
    }
    const std::size_t begin = result.text.size() + span.begin - copied;
    const std::size_t upto = end != SIZE_MAX ? end : mark;
    result.text += text.substr(copied, upto - copied);
    copied = upto;
    if (end == SIZE_MAX && !end_) {
      throw std::runtime_error(
          "the model has no end-of-text token, and so could not learn to stop; set eos_token in "
          "its tokenizer_config.json");
    }
    if (end == SIZE_MAX && end_) result.text += text_.tokenizer->decode({&*end_, 1});
    result.counted.push_back({.begin = begin, .end = result.text.size()});
  }
  result.text += text.substr(copied);
  return result;
}

Tokens SampleMaker::encode(const Sample& sample) const {
  constexpr std::size_t kShort = 1024;
  const Tokenizer& tokenizer = *text_.tokenizer;
  const Tokens plain = tokenizer.encode(sample.text);
  std::size_t place = 0;
  std::size_t count = 0;
  const auto advance = [&](std::size_t to) {
    count = to < kShort || place == 0 || to == sample.text.size()
                ? tokens_before(to, sample.text, plain, tokenizer)
                : std::min(count + tokens_between(place, to, sample.text, tokenizer), plain.size());
    place = to;
    return count;
  };
  Tokens tokens = plain;
  for (const jinja::Span& span : sample.counted) {
    const std::size_t first = advance(span.begin);
    for (std::size_t i = first, end = advance(span.end); i < end; ++i) tokens[i] |= kCountsInLoss;
  }
  if (sample.is_chat || tokens.empty()) return tokens;
  const Tokens& start = tokenizer.start();
  if (options_->as_undated_run || common_start(start, plain) < start.size())
    tokens.insert(tokens.begin(), start.begin(), start.end());
  if (end_ && plain.back() != *end_) tokens.push_back(*end_ | kCountsInLoss);
  return tokens;
}

}  // namespace ampengine::lm
