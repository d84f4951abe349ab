#include <algorithm>
#include <exception>
#include <iostream>
#include <string>

#include "corpus.h"
#include "settings.h"
#include "train.h"

int main(int argc, char** argv) {
  try {
    const std::optional<gpt::Settings> settings = gpt::parse_flags(argc, argv);
    if (!settings) return 0;
    const gpt::Corpus corpus(
        settings->data ? gpt::read_text(*settings->data) : gpt::read_project(GPT_PROJECT_FOLDER),
        settings->by_bytes);
    corpus.require_context(settings->preset.shape.context);
    gpt::train(*settings, corpus);
    return 0;
  } catch (const std::exception& error) {
    std::string line = error.what();  // it may quote a file name or a flag
    std::ranges::replace_if(line, [](unsigned char c) { return c < ' '; }, ' ');
    std::cerr << "gpt: " << line << '\n';
    return 1;
  }
}
