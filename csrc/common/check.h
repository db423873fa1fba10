// Argument errors. Python sees each C++ type below as the exception of the same name.
#pragma once

#include <sstream>
#include <stdexcept>

namespace rcnn {

using RuntimeError = std::runtime_error;
using IndexError = std::out_of_range;

// torch 2.16 turns this into a RuntimeError, so rcnn_ops/_op.py knows it by its first words.
struct ValueError : std::invalid_argument {
  explicit ValueError(const std::string& cause) : invalid_argument("Invalid value: " + cause) {}
};

template <class Error = RuntimeError, class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// The parts are formatted only on failure.
template <class Error = RuntimeError, class... Parts>
void check(bool ok, const Parts&... parts) {
  if (!ok) fail<Error>(parts...);
}

}  // namespace rcnn
