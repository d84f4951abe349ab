#include "model/download.h"

#include <curl/curl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <system_error>

#include "text/text.h"

namespace gpt {

void download(const std::string& url, const std::string& token, const std::filesystem::path& file) {
  constexpr long kPatienceSeconds = 60;
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  const std::string part = file.string() + ".part";
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(part.c_str(), "ab"),
                                                               std::fclose);
  if (!stream || !curl)
    throw std::system_error(errno, std::generic_category(), "cannot write " + in_quotes(part));

  // Of several ranks, one downloads and the others wait.
  flock(fileno(stream.get()), LOCK_EX);
  if (std::filesystem::exists(file)) return;
  std::filesystem::resize_file(part, 0);

  std::array<char, CURL_ERROR_SIZE> message{};
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_WRITEDATA, stream.get());
  set(CURLOPT_ERRORBUFFER, message.data());
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  if (!token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  for (const char* name :
       {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {  // the curl program reads these; its library does not
    if (const char* bundle = std::getenv(name); bundle != nullptr && *bundle != 0)
      set(CURLOPT_CAINFO, bundle);
  }
  const CURLcode status = curl_easy_perform(curl.get());
  if (status == CURLE_OK && std::fflush(stream.get()) == 0 && fsync(fileno(stream.get())) == 0) {
    return std::filesystem::rename(part, file);
  }
  const std::string cause = status == CURLE_OK || status == CURLE_WRITE_ERROR
                                ? std::generic_category().message(errno)
                                : message.data();
  std::remove(part.c_str());
  throw std::runtime_error("cannot download " + url + ": " + cause);
}

}  // namespace gpt
