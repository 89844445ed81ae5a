// The device program: its command line and exit statuses.
#include <sys/auxv.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <iostream>
#include <span>

#include "check.h"
#include "errors.h"
#include "profile.h"
#include "rpc.h"
#include "thread_pool.h"
#include "threads.h"

namespace edgeship {
namespace {

enum ExitStatus { kPassed = 0, kCheckFailed = 1, kBadUsage = 2, kDeviceFailed = 3 };

constexpr int kMostThreads = 1024;
constexpr std::string_view kUsage = R"(usage: agent COMMAND [--bundle DIR] [--threads N]

  check [--json]   run the reference cases, and compare with PyTorch's outputs
  time             print the latency on the first reference case, as JSON
  rpc              speak TVM RPC on stdin and stdout

  --bundle DIR     where the bundle is; by default, beside this program
  --threads N      by default the target's `threads`, else every usable core
)";

struct Options {
  std::string command;
  std::optional<std::string> bundle;
  std::optional<int> threads;
  bool json = false;
  bool help = false;
};

int ParseThreads(const std::string& text) {
  int threads = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, threads).ptr != end || threads < 1 || threads > kMostThreads) {
    throw UsageError(Text("--threads takes a number from 1 to ", kMostThreads, ", not `", text, "`"));
  }
  return threads;
}

Options ParseOptions(std::span<char*> words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    const size_t equals = word.find('=');
    const std::string flag = word.substr(0, equals);
    auto value = [&]() -> std::string {
      if (equals != std::string::npos) return word.substr(equals + 1);
      if (++i == words.size()) throw UsageError(flag + " needs a value");
      return words[i];
    };
    if (flag == "--bundle") {
      options.bundle = value();
    } else if (flag == "--threads") {
      options.threads = ParseThreads(value());
    } else if (word == "--json") {
      options.json = true;
    } else if (word == "--help" || word == "-h") {
      options.help = true;
    } else if (options.command.empty() && (word == "check" || word == "time" || word == "rpc")) {
      options.command = word;
    } else {
      throw UsageError(Text("unknown argument `", word, "`"));
    }
  }
  if (options.command.empty() && !options.help) throw UsageError("a command is missing");
  return options;
}

// Not through /proc/self/exe, which a jail may lack.
std::string OwnPath() {
  const char* started_as = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  std::unique_ptr<char, decltype(&std::free)> resolved(realpath(started_as, nullptr), std::free);
  return resolved ? resolved.get() : started_as;
}

// Never freed: the process ends with the model, and need not wait for its memory to be taken apart.
Model& LoadModel(const Options& options) {
  const std::string program = OwnPath();
  Manifest manifest = Manifest::Read(options.bundle.value_or(program.substr(0, program.rfind('/'))));
  // Kernels trust the manifest's shapes, so it must be this very program's.
  manifest.Verify("agent", program);
  StartThreadPool(options.threads.value_or(manifest.threads.value_or(UsableCores())));
  return *new Model(std::move(manifest));
}

ExitStatus RunCommand(const Options& options) {
  if (options.help) {
    std::cout << kUsage << std::flush;
    return kPassed;
  }
  if (options.command == "check")
    return ReportCheck(LoadModel(options), options.json) ? kPassed : kCheckFailed;
  if (options.command == "time") {
    ReportLatency(LoadModel(options));
    return kPassed;
  }
  ExitOnHangUp();
  ServeRpc(LoadModel(options));
  return kPassed;
}

ExitStatus Main(std::span<char*> words) {
  Options options;
  try {
    options = ParseOptions(words);
    return RunCommand(options);
  } catch (const UsageError& error) {
    std::cerr << "agent: " << error.what() << "\n\n" << kUsage;
    return kBadUsage;
  } catch (const std::exception& error) {
    std::cerr << "agent: " << MessageOf(error) << std::endl;
    if (options.json) ReportCheckError(MessageOf(error));
    return dynamic_cast<const BundleError*>(&error) ? kCheckFailed : kDeviceFailed;
  }
}

}  // namespace
}  // namespace edgeship

int main(int argc, char** argv) {
  // Kernels also run on the calling thread, and the first thread's stack is only what `ulimit` allows.
  edgeship::StartThread([=] { _exit(edgeship::Main({argv + 1, argv + argc})); });
  while (true) pause();
}
