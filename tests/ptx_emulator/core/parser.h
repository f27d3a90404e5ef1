// A kernel's body as statements whose operands are still text. Every Text points into the body.
#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "types.h"

struct Scope {
  Scope* parent = nullptr;
  std::unordered_map<Text, Type const*> registers;
  std::unordered_map<Text, Type const*> numbered;  // `%r<9>`, by its stem
  std::unordered_map<Text, int> labels;            // to statement indices
  std::unordered_map<Text, Slot> slots;            // given at a register's first use

  Type const* register_type(Text name) const;  // null unless this very scope declares it
};

struct Statement {
  int line;
  Text text;
  Text guard;
  Text opcode;
  Text operands;
  Scope* scope;
};

struct Body {
  std::vector<Statement> statements;
  std::deque<Scope> scopes;
};

Body parse_body(Text text, int first_line);  // the text has no comments
Text trim(Text text, Text characters = " \t\r\n");
std::vector<Text> split(Text text, char separator = ',');  // outside brackets and braces
std::optional<u64> literal(Text text, Type const& type);   // a number's bits as that type
