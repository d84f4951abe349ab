// The safetensors reader on hostile files. This program is built with AddressSanitizer and UBSan,
// and runs under a cap on its memory.
#include <gtest/gtest.h>

#include <fstream>
#include <random>
#include <sstream>

#include "io/fuzz_reader.h"
#include "io/header.h"
#include "support/test_data.h"

namespace ampengine::test {
namespace {

std::string framed(const std::string& json, std::size_t data = 0, std::uint64_t claimed = 0) {
  const std::uint64_t length = claimed > 0 ? claimed : json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json +
         std::string(data, 'x');
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F32") {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

std::string one(const std::string& shape, const std::string& offsets, std::size_t data) {
  return framed("{" + entry("a", shape, offsets) + "}", data);
}

TEST(Reader, AcceptsWhatTheFormatAllows) {
  for (const std::string& file :
       {framed("{}"), framed(R"({"__metadata__":null}  )"), one("", "0,4", 4), one("3,0", "0,0", 0),
        framed("{" + entry("b", "1", "4,8") + "," + entry("e", "0", "4,4") + "," +
                   entry("a", "1", "0,4") + "}",
               8)}) {
    EXPECT_EQ(reader_error(file, true), "");
  }
}

TEST(Reader, NamesEachFault) {
  std::string ones = "1";
  for (std::size_t i = 0; i < io::kMaxDimensions; ++i) ones += ",1";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {framed("{}", 0, UINT64_MAX), "the limit is"},
      {framed("{}", 0, io::kMaxHeaderBytes), "cut short"},
      {one("2", "0,8", 7), "cut short"},
      {one("1099511627776", "0,4398046511104", 8), "cut short"},
      {one("3", "0,8", 8), "do not span"},
      {one("0", "8,0", 8), "do not span"},
      {one("4294967296,4294967296", "0,0", 0), "too large"},
      {one("0,4294967296,4294967296", "0,0", 0), "too large"},
      {one("1", "4,8", 8), "a gap"},
      {one("-1", "0,4", 4), "negative"},
      {one("1.5", "0,4", 4), "the number"},
      {one("1", "0,4,8", 4), "two numbers"},
      {one(ones, "0,4", 4), "more than 32"},
      {one(std::string(1'000'000, '['), "0,4", 4), "a list"},
      {framed(R"({"__metadata__":{"a":{"b":{}}}})"), "an object"},
      {framed(R"({"a":{"x":)" + std::string(1'000'000, '[')), "levels of brackets"},
      {framed("{" + entry("a", "7", "0,4", "F4") + "}", 4), "inside a byte"},
      {framed("{" + entry("a", "2", "0,8") + "," + entry("b", "1", "4,8") + "}", 8), "overlap"},
      {framed("{" + entry("a", "1", "0,4") + "," + entry("a", "1", "4,8") + "}", 8), "twice"},
      {framed("{" + entry("\\u001b", "1", "0,4", "F99") + "}", 4), R"("\u001b" the unknown type)"},
      {framed(R"({"a":{"dtype":"F32"}})"), "lacks"},
      {framed("{} x"), "not valid JSON"},
      {"just some text", "not a safetensors file"}};
  for (const auto& [file, part] : cases) {
    for (const bool knows_size : {true, false}) {
      const std::string error = reader_error(file, knows_size);
      EXPECT_NE(error.find(part), std::string::npos) << part << " is not in: " << error;
    }
  }
  EXPECT_NE(reader_error(one("1", "0,4", 5), true).find("too long"), std::string::npos);
}

TEST(Reader, SurvivesSeededMutations) {
  std::ostringstream fixture;
  fixture << std::ifstream(ampengine::test::data_file("version_1.safetensors")).rdbuf();
  ASSERT_EQ(reader_error(fixture.str(), true), "");
  const std::string json = R"({"__metadata__":{"k":"v"},)" + entry("a", "2,1", "0,8") + "," +
                           entry("b", "4", "8,16", "F16") + "}";
  const std::vector<std::string> pieces = {"",
                                           "0",
                                           "8",
                                           ",",
                                           "[",
                                           "]",
                                           "{",
                                           "}",
                                           "\"",
                                           "-",
                                           " ",
                                           "null",
                                           "9223372036854775807",
                                           "\xff",
                                           R"("shape":[],)"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  const auto mutated = [&](std::string bytes) {
    for (std::size_t edits = 1 + random() % 3; edits > 0; --edits) {
      const std::size_t place = random() % bytes.size();
      const std::size_t count = random() % 3;
      bytes.replace(place, count, pieces[random() % pieces.size()]);
    }
    return bytes;
  };
  int accepted = 0;
  for (int i = 0; i < 30'000; ++i)
    accepted += reader_error(framed(mutated(json), 16), i % 2 == 0).empty() ? 1 : 0;
  EXPECT_GT(accepted, 300);  // the mutations reach the end of the reader
  for (int i = 0; i < 1000; ++i) reader_error(mutated(fixture.str()), i % 2 == 0);
}

}  // namespace
}  // namespace ampengine::test
