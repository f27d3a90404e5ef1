#include "parser.h"

#include <algorithm>
#include <cstdlib>

Type const* Scope::register_type(Text name) const {
  if (auto found = registers.find(name); found != registers.end()) return found->second;
  Text const stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  auto const found = numbered.find(stem);
  return stem != name && found != numbered.end() ? found->second : nullptr;
}

Text trim(Text text, Text characters) {
  size_t const first = text.find_first_not_of(characters);
  if (first == Text::npos) return "";
  return text.substr(first, text.find_last_not_of(characters) + 1 - first);
}

std::vector<Text> split(Text text, char separator) {
  std::vector<Text> parts;
  size_t start = 0;
  int depth = 0;
  for (size_t at = 0; at <= text.size(); ++at) {
    char const c = at < text.size() ? text[at] : separator;
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (c != separator || depth) continue;
    if (Text const part = trim(text.substr(start, at - start)); !part.empty())
      parts.push_back(part);
    start = at + 1;
  }
  return parts;
}

std::optional<u64> literal(Text text, Type const& type) {
  size_t const digits = text.starts_with('-');
  if (text.size() <= digits || !isdigit(text[digits])) return std::nullopt;
  std::string const number(text);
  char const marker = number[0] == '0' ? tolower(number[1]) : 0;
  double value;
  if (marker == 'f' || marker == 'd') {
    u64 const bits = strtoull(&number[2], nullptr, 16);
    if (type.size == (marker == 'f' ? 4 : 8)) return bits;
    value = marker == 'f' ? std::bit_cast<float>(u32(bits)) : std::bit_cast<double>(bits);
  } else if (number.find('.') != Text::npos || type.name == "f32" || type.name == "f64") {
    value = strtod(number.c_str(), nullptr);
  } else {
    u64 const whole = strtoull(number.c_str(), nullptr, 0);
    return type.kind == Type::Predicate ? whole != 0 : whole;
  }
  return type.size == 8 ? std::bit_cast<u64>(value) : std::bit_cast<u32>(float(value));
}

// Removes a word from the front of a text.
static Text take_word(Text& text) {
  size_t const end = std::min(text.find_first_of(" \t\r\n{[%"), text.size());
  Text const word = text.substr(0, end);
  text = trim(text.substr(end));
  return word;
}

static void declare_registers(Scope& scope, Text text) {
  text = trim(text.substr(strlen(".reg")), " \t.");
  Type const* type = find_type(take_word(text));
  if (!type) return;  // an instruction that uses one of these is unsupported
  for (Text name : split(text)) {
    size_t const count = name.find('<');
    (count == Text::npos ? scope.registers : scope.numbered)[name.substr(0, count)] = type;
  }
}

static Statement make_statement(Text text, int line, Scope* scope) {
  Statement statement{line, text, "", "", "", scope};
  if (text.starts_with('@')) {
    size_t const end = std::min(text.find_first_of(" \t\r\n"), text.size());
    statement.guard = text.substr(1, end - 1);
    text = trim(text.substr(end));
  }
  statement.opcode = take_word(text);
  statement.operands = text;
  return statement;
}

// The length of `name:` at the start of a text, or 0.
static size_t label_length(Text text) {
  size_t at = 0;
  while (at < text.size() && (isalnum(text[at]) || strchr("_$% \t", text[at]))) ++at;
  return text.substr(at).starts_with(':') ? at + 1 : 0;
}

Body parse_body(Text text, int line) {
  Body body;
  Scope* scope = &body.scopes.emplace_back();
  while (!text.empty()) {
    size_t length = 1;
    if (text[0] == '{') {
      body.scopes.emplace_back().parent = scope;
      scope = &body.scopes.back();
    } else if (text[0] == '}') {
      if (scope->parent) scope = scope->parent;
    } else if (text.starts_with(".loc") && !text.starts_with(".local")) {
      length = std::min(text.find('\n'), text.size());
    } else if (isspace(text[0]) || text[0] == ';') {
      length = 1;
    } else if ((length = label_length(text))) {
      scope->labels[trim(text.substr(0, length - 1))] = body.statements.size();
    } else {
      length = std::min(text.find(';'), text.size());
      Text const statement = trim(text.substr(0, length));
      if (statement.starts_with(".reg")) declare_registers(*scope, statement);
      if (statement[0] != '.') body.statements.push_back(make_statement(statement, line, scope));
    }
    line += std::count(text.begin(), text.begin() + length, '\n');
    text.remove_prefix(length);
  }
  return body;
}
