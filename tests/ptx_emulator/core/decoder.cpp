#include "decoder.h"

// Cache hints, and ordering and scope: one warp runs at a time, so every access is ordered.
constexpr Text kIgnored =
    "sync|aligned|uni|L1::*|L2::*|ca|cg|cs|lu|cv|wb|wt|nc|"
    "weak|volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys";

static std::unordered_map<Text, Decoder>& table(bool floats) {
  static std::unordered_map<Text, Decoder> tables[2];
  return tables[floats];
}

Registration::Registration(Decoder decoder, Text names, bool floats) {
  for (Text name : split(names, '|')) table(floats)[name] = decoder;
}

static std::pair<Text, Decoder> look_up(Text opcode) {
  bool is_float = false;
  for (Text part : split(opcode, '.')) {
    if (Type const* type = find_type(part)) is_float = type->kind == Type::Float;
  }
  for (size_t end = opcode.size(); end != Text::npos; end = opcode.rfind('.')) {
    opcode = opcode.substr(0, end);
    for (bool floats : {is_float, false}) {
      if (auto found = table(floats).find(opcode); found != table(floats).end()) return *found;
    }
  }
  unsupported("unknown opcode");
}

// Decodes a statement. One that is not modelled gets a step that fails.
static Instruction decode(Program& program, Statement const& statement) {
  Instruction result{&statement};
  try {
    if (Text const guard = statement.guard; !guard.empty()) {
      result.guard_flip = guard[0] == '!' ? kAllLanes : 0;
      result.guard = Op(program, result, statement.opcode).source(kPred, trim(guard, "!"));
    }
    auto const [name, decoder] = look_up(statement.opcode);
    Op op(program, result, name);
    if (op.flag("L2::cache_hint")) op.source(kU64, op.take_last());
    result.step = op.finish(decoder(op));
  } catch (Error& error) {
    error.message = "unsupported instruction: " + error.message;
    program.problems += print("line %d: %.*s: %s\n", statement.line, int(statement.opcode.size()),
                              statement.opcode.data(), error.message.c_str());
    result.step = [error](Warp&) { throw error; };
    result.jump = -1;
    result.members = kNoSlot;
  }
  return result;
}

Program::Program(Text source, int first_line, std::vector<Variable> variables)
    : text(source), body(parse_body(text, first_line)), variables(std::move(variables)) {
  instructions.reserve(body.statements.size());
  for (Statement const& statement : body.statements)
    instructions.push_back(decode(*this, statement));
}

Slot Program::allocate(int size, u64 value) {
  Slot const slot = initial.size();
  for (int half = 0; half <= (size == 8); ++half) {
    for (u32& lane : initial.emplace_back().lane) lane = value >> 32 * half;
  }
  return slot;
}

Op::Op(Program& program, Instruction& result, Text name)
    : program(program),
      result(result),
      name(name),
      modifiers(split(result.statement->opcode.substr(name.size()), '.')),
      operands(split(result.statement->operands)) {}

static bool matches(Text pattern, Text word) {
  while (!pattern.empty()) {
    Text const choice = pattern.substr(0, pattern.find('|'));
    if (choice.ends_with('*') ? word.starts_with(trim(choice, "*")) : word == choice) return true;
    pattern.remove_prefix(std::min(pattern.size(), choice.size() + 1));
  }
  return false;
}

Text Op::option(Text pattern) {
  for (auto at = modifiers.begin(); at != modifiers.end(); ++at) {
    Text const found = *at;
    if (!matches(pattern, found)) continue;
    modifiers.erase(at);
    return found;
  }
  return "";
}

Text Op::require(Text pattern) {
  Text const found = option(pattern);
  if (found.empty()) unsupported("expected a modifier like", pattern);
  return found;
}

Type const& Op::type() {
  for (Text modifier : modifiers) {
    if (find_type(modifier)) return *find_type(option(modifier));
  }
  unsupported("expected a type");
}

Space Op::space() {
  Text const found = option("global|local|const|param|param::entry|shared*");
  if (found.empty()) return Space::Generic;
  if (found.starts_with("shared"))
    return found.ends_with("cluster") ? Space::Cluster : Space::Shared;
  if (found.starts_with("param")) return Space::Param;
  return found == "global" ? Space::Global : found == "local" ? Space::Local : Space::Const;
}

Text Op::take() {
  if (operands.empty()) unsupported("too few operands");
  Text const first = operands.front();
  operands.erase(operands.begin());
  return first;
}

Text Op::take_last() {
  if (operands.empty()) unsupported("too few operands");
  Text const last = operands.back();
  operands.pop_back();
  return last;
}

static s64 integer(Text text) {
  auto const value = literal(trim(text), kU64);
  if (!value) unsupported("expected a number, not", text);
  return *value;
}

// `base+offset`
static std::pair<Text, s64> split_offset(Text text) {
  size_t const plus = text.find('+');
  return {trim(text.substr(0, plus)), plus == Text::npos ? 0 : integer(text.substr(plus + 1))};
}

s64 Op::constant() { return integer(take()); }

std::pair<Slot, Type const*> Op::find_register(Text text) const {
  for (Scope* scope = result.statement->scope; scope; scope = scope->parent) {
    if (Type const* type = scope->register_type(text)) {
      auto const [at, is_new] = scope->slots.try_emplace(text);
      if (is_new) at->second = program.allocate(type->size, type->name == "pred" ? 0 : ~u64(0));
      return {at->second, type};
    }
  }
  return {kNoSlot, nullptr};
}

int Op::find_variable(Text text) const {
  for (size_t i = 0; i < program.variables.size(); ++i) {
    if (program.variables[i].name == text) return i;
  }
  return -1;
}

bool Op::next_is_predicate() const {
  Type const* type = operands.empty() ? nullptr : find_register(operands[0]).second;
  return type && type->kind == Type::Predicate;
}

Slot Op::source(Type const& type, Text text) {
  if (text.starts_with('!')) {
    Slot const plain = source(kPred, trim(text.substr(1))), negated = program.allocate(1, 0);
    before_.push_back([=](Warp& w) { w.write_bits(negated, ~w.get_bits(plain)); });
    return negated;
  }
  if (auto const [slot, declared] = find_register(text); declared) {
    if (type.size < 8 || declared->size == 8) return slot;
    Slot const narrow = slot, wide = program.allocate(8, 0);
    before_.push_back([=](Warp& w) { w.registers[wide] = w.registers[narrow]; });
    return wide;
  }
  if (auto const value = literal(text == "WARP_SZ" ? "32" : text, type)) {
    auto const [at, is_new] = program.constants.try_emplace(*value);
    if (is_new) at->second = program.allocate(8, *value);
    return at->second;
  }
  Slot const slot = program.allocate(8, 0);
  if (matches("%clock|%clock64|%globaltimer", text)) {
    before_.push_back([=](Warp& w) { w.write_all(slot, w.steps); });
    return slot;
  }
  auto const [symbol, offset] = split_offset(text);
  int const variable = find_variable(symbol);
  if (variable < 0 && !is_special_register(symbol)) unsupported("unknown operand", text);
  program.named.push_back({slot, symbol, variable, offset});
  return slot;
}

Slot Op::target(Type const& type, Text text) {
  if (text == "_") return program.allocate(type.size, 0);
  auto const [slot, declared] = find_register(text);
  if (!declared || declared->size < type.size) unsupported("the result does not fit", text);
  if (declared->size == 8 && type.size < 8) {
    after_.push_back([slot = slot, is_signed = type.kind == Type::Signed](Warp& w) {
      Plane high;
      for (int i = 0; i < kLanes; ++i) high[i] = is_signed ? s32(w.get(slot, i)) >> 31 : 0;
      w.write(slot + 1, high);
    });
  }
  return slot;
}

std::vector<Slot> Op::sources(Type const& type) {
  std::vector<Slot> slots;
  for (Text text : split(trim(take(), "{}"))) slots.push_back(source(type, text));
  return slots;
}

std::vector<Slot> Op::targets(Type const& type) {
  std::vector<Slot> slots;
  for (Text text : split(trim(take(), "{}"))) slots.push_back(target(type, text));
  return slots;
}

std::pair<Slot, Slot> Op::target_pair(Type const& type) {
  std::vector<Text> const parts = split(take(), '|');
  if (parts.empty()) unsupported("too few operands");
  return {target(type, parts[0]), target(kPred, parts.size() > 1 ? parts[1] : "_")};
}

Address Op::address(Space space, Text text) {
  auto const [base, offset] = split_offset(trim(text, "[]"));
  if (int const variable = find_variable(base); variable >= 0 && space == Space::Generic) {
    space = program.variables[variable].space;
  }
  return {space, source(window_start(space) ? kU32 : kU64, base), offset};
}

int Op::label() {
  Text const text = take();
  for (Scope* scope = result.statement->scope; scope; scope = scope->parent) {
    if (auto found = scope->labels.find(text); found != scope->labels.end()) return found->second;
  }
  unsupported("unknown label", text);
}

Slot Op::converge(Text members) { return result.members = source(kU32, members); }

Step Op::finish(Step step) {
  for (Text modifier : modifiers) {
    if (!matches(kIgnored, modifier)) unsupported("cannot handle", modifier);
  }
  if (!operands.empty()) unsupported("cannot handle", operands[0]);
  if (before_.empty() && after_.empty()) return step;
  before_.push_back(std::move(step));
  before_.insert(before_.end(), after_.begin(), after_.end());
  return [steps = std::move(before_)](Warp& w) {
    for (Step const& each : steps) each(w);
  };
}
