// The instruction table, and the tools that turn a statement into a closure over a warp.
//
// A decoder takes modifiers and operands from an Op and returns a step. Anything that it leaves
// behind makes the instruction unsupported. Every operand, even a constant, becomes a slot.
#pragma once

#include "machine.h"

constexpr Slot kNoSlot = ~0u;

struct Instruction {
  Statement const* statement = nullptr;
  Step step{};
  Slot guard = kNoSlot;
  Lanes guard_flip = 0;    // all lanes for `@!p`
  int jump = -1;           // where a branch goes
  Slot members = kNoSlot;  // the lanes that must execute it together, as bits
};

struct Variable {
  std::string name;
  Space space;
};

// A slot that is filled when a warp starts: a special register or a variable's address.
struct NamedSlot {
  Slot slot;
  Text name;
  int variable;  // an index, or -1 for a special register
  s64 offset;
};

struct Program {
  Program(Text source, int first_line, std::vector<Variable> variables);

  std::string const text;
  Body body;
  std::vector<Variable> const variables;
  std::vector<Instruction> instructions;
  std::vector<Plane> initial;  // the register file: poison, and the constants
  std::vector<NamedSlot> named;
  std::unordered_map<u64, Slot> constants;
  std::string problems;  // a line for each instruction that will fail if it is executed

  Slot allocate(int size, u64 value);
};

bool is_special_register(Text name);

// A statement being decoded. Operands are taken in order, unless one is given as text.
class Op {
 public:
  Op(Program& program, Instruction& result, Text name);

  // Modifiers. A pattern is alternatives such as "add|min|m64n*", where a star stands for any end.
  Text option(Text pattern);  // takes the first that matches; empty if none does
  bool flag(Text pattern) { return !option(pattern).empty(); }
  Text require(Text pattern);
  Type const& type();
  Space space();

  Text take();
  Text take_last();
  s64 constant();
  bool next_is_predicate() const;
  Slot source(Type const& type) { return source(type, take()); }
  Slot source(Type const& type, Text text);
  Slot target(Type const& type) { return target(type, take()); }
  Slot target(Type const& type, Text text);     // a wider register gets the value extended
  std::vector<Slot> sources(Type const& type);  // `{a, b}`, or a lone operand
  std::vector<Slot> targets(Type const& type);
  std::pair<Slot, Slot> target_pair(Type const& type);  // `d|p`, whose predicate is optional
  Address address(Space space) { return address(space, take()); }
  Address address(Space space, Text text);
  int label();
  Slot converge(Text members = "-1");  // holds the instruction until those lanes have reached it

  Step finish(Step step);  // checks that nothing is left, and adds the operands' conversions

  Program& program;
  Instruction& result;
  Text const name;
  std::vector<Text> modifiers, operands;

 private:
  std::pair<Slot, Type const*> find_register(Text text) const;
  int find_variable(Text text) const;

  std::vector<Step> before_, after_;
};

using Decoder = Step (*)(Op&);

// Registers a decoder for the opcodes that start with one of `names` ("a|b"). The longest name
// wins. With `floats`, it gets only the opcodes whose last type is a floating-point one.
struct Registration {
  Registration(Decoder decoder, Text names, bool floats = false);
};

#define INSTRUCTION(decoder, ...)                                         \
  static Step decoder(Op&);                                               \
  static Registration const decoder##_registration(decoder, __VA_ARGS__); \
  static Step decoder(Op& op)
