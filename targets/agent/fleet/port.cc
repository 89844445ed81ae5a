#include "port.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <memory>

namespace edgeship::fleet {
namespace {

constexpr size_t kLongestAnswer = 16384;

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses Resolve(const Release& release) {
  addrinfo wanted{}, *found = nullptr;
  wanted.ai_socktype = SOCK_STREAM;
  getaddrinfo(release.host.c_str(), std::to_string(release.port).c_str(), &wanted, &found);
  return {found, freeaddrinfo};
}

// Linux takes a connection to 0.0.0.0 or :: as one to loopback.
std::string AskIfReady(const addrinfo& address, double seconds) {
  const Descriptor link(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval patience{static_cast<time_t>(seconds), static_cast<int>(seconds * 1e3) % 1000 * 1000};
  for (int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(link, SOL_SOCKET, option, &patience, sizeof patience);
  constexpr std::string_view request =
      "GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
  std::string answer;
  if (connect(link, address.ai_addr, address.ai_addrlen) != 0) return answer;
  send(link, request.data(), request.size(), MSG_NOSIGNAL);
  char piece[1024];
  while (answer.find("\r\n\r\n") == std::string::npos && answer.size() < kLongestAnswer) {
    const ssize_t count = read(link, piece, sizeof piece);
    if (count <= 0) break;
    answer.append(piece, count);
  }
  return answer;
}

}  // namespace

std::optional<std::string> MarkAt(const Release& address, double seconds) {
  constexpr std::string_view header = "\r\nEdgeship-Release: ";
  const Addresses addresses = Resolve(address);
  for (const addrinfo* each = addresses.get(); each; each = each->ai_next) {
    const std::string answer = AskIfReady(*each, seconds);
    if (size_t start = answer.find(header);
        start != std::string::npos && answer.starts_with("HTTP/1.1 200")) {
      start += header.size();
      return answer.substr(start, answer.find('\r', start) - start);
    }
  }
  return std::nullopt;
}

bool IsMarkOf(const std::optional<std::string>& mark, const Release& release) {
  return mark && mark->starts_with(release.id + "/");
}

std::optional<std::string> ObstacleAt(const Release& address) {
  const Addresses first = Resolve(address);
  if (!first) return "no such address";
  const Descriptor trial(socket(first->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  setsockopt(trial, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (bind(trial, first->ai_addr, first->ai_addrlen) != 0) return std::strerror(errno);
  return std::nullopt;
}

}  // namespace edgeship::fleet
