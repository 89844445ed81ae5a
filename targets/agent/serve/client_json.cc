#include "client_json.h"

#include <algorithm>
#include <charconv>

#include "messages.h"

namespace edgeship {
namespace {

bool IsDigit(char letter) { return letter >= '0' && letter <= '9'; }

bool IsInNumber(char letter) {
  return IsDigit(letter) || letter == '-' || letter == '.' || letter == 'e' || letter == 'E' || letter == '+';
}

bool IsWide(std::string_view number) {
  const char* end = number.data() + number.size();
  if (number.size() >= 19 && std::ranges::all_of(number, IsDigit)) {
    int64_t narrow;
    return std::from_chars(number.data(), end, narrow).ec != std::errc{};
  }
  if (number.size() < sizeof "1e-308" - 1) return false;
  const std::string_view exponent = number.substr(number.size() - 5);
  return exponent.starts_with("e-3") || exponent.starts_with("E-3");
}

// The position after the string that starts at `at`.
size_t AfterString(std::string_view text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\';
  return at + 1;
}

// Counts brackets, colons and commas outside strings, and puts each wide number in quotes.
std::string WithinLimits(std::string_view text) {
  std::string result;
  size_t depth = 0, keys = 0, values = 0, copied = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const char letter = text[at++];
    if (letter == '"') {
      at = AfterString(text, start);
    } else if (IsInNumber(letter)) {
      while (at < text.size() && IsInNumber(text[at])) ++at;
      if (const auto number = text.substr(start, at - start); IsWide(number)) {
        result.append(text.substr(copied, start - copied)).append("\"").append(number).append("\"");
        copied = at;
      }
    } else if (letter == ']' || letter == '}') {
      depth -= depth > 0;
    } else if ((letter == '[' || letter == '{') && ++depth > kDeepestJson) {
      throw Refusal(400, Text("the JSON is nested deeper than the limit of ", kDeepestJson));
    } else if (letter == ':' && ++keys > kMostJsonKeys) {
      throw Refusal(400, Text("the JSON has more keys than the limit of ", kMostJsonKeys));
    } else if ((letter == ',' || letter == '[') && ++values > kMostJsonValues) {
      throw Refusal(413, Text("the JSON has more values than the limit of ", kMostJsonValues,
                              "; send large tensors as binary data"));
    }
  }
  return result.append(text.substr(copied));
}

}  // namespace

ffi::Any ParseClientJson(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (!syntax::IsUtf8(text)) {
    throw Refusal(400,
                  "the JSON is not UTF-8; if binary tensors follow it, give its length in the header "
                  "Inference-Header-Content-Length");
  }
  ffi::String error;
  ffi::Any value = ffi::json::Parse(WithinLimits(text), &error);
  if (!error.empty()) throw Refusal(400, Text("the body is not valid JSON: ", error));
  return value;
}

std::optional<std::string> WideNumber(const ffi::Any& value) {
  auto text = value.try_cast<std::string>();
  return text && std::ranges::all_of(*text, IsInNumber) && IsWide(*text) ? text : std::nullopt;
}

}  // namespace edgeship
