#include "basics.h"

#include <cstdarg>
#include <cstdio>

static std::string print_list(char const* pattern, va_list arguments) {
  char text[1024];
  vsnprintf(text, sizeof text, pattern, arguments);
  return text;
}

std::string print(char const* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text = print_list(pattern, arguments);
  va_end(arguments);
  return text;
}

void fail(Fault fault, char const* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  Error error{fault, print_list(pattern, arguments), ""};
  va_end(arguments);
  throw error;
}

void unsupported(char const* problem, Text subject) {
  char const* gap = subject.empty() ? "" : " ";
  fail(Fault::Unsupported, "%s%s%.*s", problem, gap, int(subject.size()), subject.data());
}
