// `agent fleet …`: the device's side of rollouts. edgeship runs these commands; people need not.
#pragma once

#include <span>

namespace edgeship::fleet {

// Takes the words after `fleet`, and returns the exit status.
int Main(std::span<char*> words);

}  // namespace edgeship::fleet
