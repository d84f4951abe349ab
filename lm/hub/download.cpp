#include "hub/download.h"

#include <curl/curl.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "base/environment.h"
#include "base/text.h"

namespace ampengine::lm {
namespace {

namespace fs = std::filesystem;

constexpr long kPatienceSeconds = 60;
constexpr int kMostTries = 5;

/// One request, which appends to the file.
class Attempt {
 public:
  explicit Attempt(const Download& request) : progress_(request.on_progress) {
    const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(
        std::fopen(request.file.c_str(), "ab"), std::fclose);
    const auto cannot_write = [&] {
      return std::system_error(errno, std::generic_category(),
                               "cannot write " + in_quotes(request.file));
    };
    if (!stream || !curl) throw cannot_write();
    start_ = static_cast<curl_off_t>(fs::file_size(request.file));

    const auto set = [&](CURLoption option, auto value) {
      curl_easy_setopt(curl.get(), option, value);
    };
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_RESUME_FROM_LARGE, start_);
    set(CURLOPT_WRITEDATA, stream.get());
    set(CURLOPT_HEADERFUNCTION, on_header);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, on_progress);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_ERRORBUFFER, message.data());
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
    if (!request.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
    }
    // The curl program reads these; its library does not.
    for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
      if (const auto bundle = variable(name)) set(CURLOPT_CAINFO, bundle->c_str());
    }
    result = curl_easy_perform(curl.get());
    if (result == CURLE_WRITE_ERROR || std::fflush(stream.get()) != 0 ||
        fsync(fileno(stream.get())) != 0)
      throw cannot_write();
    curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(curl.get(), CURLINFO_RETRY_AFTER, &retry_after_s);
  }

  /// The server will not, or cannot, go on from what the file holds.
  [[nodiscard]] bool must_start_over() const {
    return result == CURLE_RANGE_ERROR || status == 416;
  }

  [[nodiscard]] bool may_pass() const {
    if (result == CURLE_HTTP_RETURNED_ERROR) return status == 408 || status == 429 || status >= 500;
    constexpr std::array kBroken = {CURLE_PARTIAL_FILE, CURLE_RECV_ERROR,         CURLE_SEND_ERROR,
                                    CURLE_GOT_NOTHING,  CURLE_OPERATION_TIMEDOUT, CURLE_HTTP2,
                                    CURLE_HTTP2_STREAM};
    constexpr std::array kUnreached = {CURLE_COULDNT_CONNECT, CURLE_COULDNT_RESOLVE_HOST,
                                       CURLE_SSL_CONNECT_ERROR};
    return std::ranges::count(kBroken, result) > 0 ||
           (start_ > 0 && std::ranges::count(kUnreached, result) > 0);
  }

  CURLcode result = CURLE_OK;
  long status = 0;
  curl_off_t retry_after_s = 0;
  std::string commit;
  std::array<char, CURL_ERROR_SIZE> message{};

 private:
  static std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    constexpr std::string_view kName = "x-repo-commit:";
    if (size > kName.size() && strncasecmp(data, kName.data(), kName.size()) == 0) {
      static_cast<Attempt*>(self)->commit = trimmed({data + kName.size(), size - kName.size()});
    }
    return size;
  }

  static int on_progress(void* self, curl_off_t total, curl_off_t done, curl_off_t /*to_send*/,
                         curl_off_t /*sent*/) {
    const Attempt& attempt = *static_cast<Attempt*>(self);
    if (attempt.progress_) attempt.progress_(attempt.start_ + done, attempt.start_ + total);
    return 0;
  }

  OnProgress progress_;
  curl_off_t start_ = 0;
};

}  // namespace

std::optional<std::string> download(const Download& request) {
  std::uintmax_t furthest = 0;
  std::string commit;
  for (int tries = 1;; ++tries) {
    const Attempt attempt(request);
    const bool changed = !commit.empty() && !attempt.commit.empty() && attempt.commit != commit;
    if (!attempt.commit.empty()) commit = attempt.commit;
    const bool starts_over = changed || attempt.must_start_over();
    if (attempt.status == 404) return std::nullopt;
    if (attempt.result == CURLE_OK && !starts_over) return commit;

    if (starts_over) fs::resize_file(request.file, 0);
    if (fs::file_size(request.file) > furthest) {
      furthest = fs::file_size(request.file);
      tries = 1;
    }
    if (tries == kMostTries || !(starts_over || attempt.may_pass())) {
      const bool barred = attempt.status == 401 || attempt.status == 403;
      throw std::runtime_error(
          "cannot download " + request.url + ": " + attempt.message.data() +
          (tries > 1 ? ", after " + std::to_string(tries) + " tries" : "") +
          (barred ? "; check the name, or give a token with access in HF_TOKEN" : ""));
    }
    const std::chrono::milliseconds asked(
        1000 * std::min<curl_off_t>(attempt.retry_after_s, kPatienceSeconds));
    if (!starts_over)
      std::this_thread::sleep_for(std::max(asked, std::chrono::milliseconds(250 << tries)));
  }
}

}  // namespace ampengine::lm
