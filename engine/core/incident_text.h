// Incidents in words.
#pragma once

#include <string>

#include "jit_templates/incident.h"

namespace laneway {

// The sentences that `rank` logs.
std::string describe(const Incident& incident, int rank, double timeoutSeconds);

// A clause that says what happened to the origin of a notice.
std::string causeOf(const Incident& notice);

// The rank that `rank` blames, or -1.
int culpritOf(const Incident& incident, int rank);

}  // namespace laneway
