// Repeats a planner's arithmetic on new sizes, and patches the results into its encoded plan.
//
// aot_attention/_launch/tracing.py writes the encoding. It is a TemplateHeader, the registers'
// first values, the Instructions, the Fields, the registers that are outputs, and the plan.
// Every result is Python's own: a replay gives up where a register could not hold that.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace aot {

struct TemplateHeader {
  uint32_t sizes, registers, instructions, fields, outputs;
};

// In the order of _OPCODES in tracing.py.
enum class Opcode : uint8_t {
  kInput,  // target = sizes[left]
  kSameSize,  // This and the comparisons are guards: the replay gives up unless they hold.
  kEqual,
  kUnequal,
  kLess,
  kAtMost,
  kAdd,
  kSubtract,
  kMultiply,
  kAbsolute,
  kDivide,  // These four are for reals alone.
  kFloor,
  kCeiling,
  kTruncate,
  kFloorDivide,  // The rest are for integers alone.
  kModulo,
  kShiftLeft,
  kShiftRight,
  kAnd,
  kOr,
  kXor,
  kBitLength,
};

struct Register {
  __int128 integer;  // A divisor's reciprocal is worked out in more than 64 bits.
  double real;       // for an integer too, or NaN if that is 2^53 or more
};

struct Instruction {
  Opcode opcode;
  uint8_t reads_integers;
  uint16_t target, left, right;
};

struct Field {
  uint32_t offset;  // in the plan
  uint16_t source;
  char format;  // in Python's struct module: H, i, I, q, Q or f
  char padding;
};

// A replay writes the registers, so the owner must guard it.
class Template {
 public:
  explicit Template(std::string_view encoded);

  // Returns false if the planner could have taken another path, or have raised an error.
  bool replay(const std::vector<int64_t>& sizes);

  // These are the results of the last replay, if it returned true.
  const std::string& plan() const { return plan_; }
  size_t outputs() const { return outputs_.size(); }
  double output(size_t i) const { return registers_[outputs_.at(i)].real; }

 private:
  bool execute(const Instruction& instruction, const int64_t* sizes);
  bool write(const Field& field);

  size_t size_count_;
  std::vector<Register> registers_;
  std::vector<Instruction> instructions_;
  std::vector<Field> fields_;
  std::vector<uint16_t> outputs_;
  std::string plan_;
};

}  // namespace aot
