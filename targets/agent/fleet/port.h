// Who answers on a release's port.
#pragma once

#include "home.h"

namespace edgeship::fleet {

// The mark of the ready server at this release's address, whichever release that is. The supervisor gives
// each server the mark "RELEASE/START".
std::optional<std::string> MarkAt(const Release& address, double seconds = 2);

bool IsMarkOf(const std::optional<std::string>& mark, const Release& release);

// Why a server could not listen there now.
std::optional<std::string> ObstacleAt(const Release& address);

}  // namespace edgeship::fleet
