#pragma once

namespace gpt {

/// Whether a launcher, this program's or another, started this process as a rank.
bool is_rank();

/// Runs this program again as `count` ranks on loopback, and returns their exit status.
int launch_ranks(int count, char* const* argv);

}  // namespace gpt
