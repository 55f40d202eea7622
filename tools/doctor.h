// `laneway doctor`: what the library would find on this machine.
#pragma once

namespace laneway {

// Prints each finding and what to fix. Returns whether a group could be made.
bool runDoctor();

}  // namespace laneway
