// What the parser offers to the files that give instructions their meaning.
#pragma once

#include <deque>
#include <initializer_list>
#include <unordered_map>

#include "../device/launch.h"
#include "lexer.h"

struct Type {
    char kind = 0;  // b, s, u, f, or p for a predicate
    uint8_t size = 0;

    bool is_float() const { return kind == 'f'; }
    bool is_signed() const { return kind == 's'; }
};

// Gives no kind if the word, without its dot, is no type.
Type type_named(Word word);

enum class Space { generic, global, constant, shared, local, parameter, call_parameter, registers };

struct Symbol {
    Word name;
    Space space;
    uint64_t place;  // an address in its space, or for the last two spaces the first register
    uint32_t size;   // in bytes, or the number of registers in a numbered set
};

struct Declaration {
    Word name;
    Type type;
    uint32_t alignment = 0;
    size_t size = 0;  // zero if the brackets are empty
};

// Reads from after the state space to before the initialiser.
Declaration read_declaration(Lexer& lexer);

// What the whole module defines.
struct Definitions {
    int target = 0;
    std::unordered_map<Word, Symbol> variables;
    std::unordered_map<Word, Declaration> shared;
    std::unordered_map<Word, Lexer> functions;  // each stands after its `.func`
};

struct Address {
    uint32_t base;  // a register
    int32_t offset;
    Symbol symbol;  // of the generic space if the base is no variable
};

struct Registers {
    uint32_t places[4];
    uint32_t count;
};

// Decodes one kernel, and after it each function that it calls. Without recursion, a function can
// have registers of its own in the kernel's file, so there is no stack.
class Decoder {
public:
    using Rule = void (*)(Decoder&);
    using Rules = std::unordered_map<Word, Rule>;

    Kernel& kernel;
    Lexer lexer;
    Word operation;  // `ld` of `ld.global.f32`
    Type types[4];

    Decoder(Kernel& kernel, const Definitions& definitions, Lexer start)
        : kernel(kernel), lexer(start), definitions(definitions) {}
    void decode_kernel();

    // Modifiers. Any that no rule has taken is an error.
    bool has(Word modifier);
    int choice(std::initializer_list<Word> modifiers);  // its index, or -1
    int required_choice(std::initializer_list<Word> modifiers);
    void ignore_prefixed(Word prefix);
    void require_target(int target);
    [[noreturn]] void unsupported() const { lexer.fail("unsupported instruction", opcode); }

    // Operands, each taken with the comma after it.
    uint32_t value();
    std::pair<uint32_t, uint32_t> value_and_predicate();  // as in `%r1|%p1`
    Registers values();                                   // one, or several in braces
    Address address();
    uint32_t constant(Register bits);

    Instruction& emit(Handler handler, std::initializer_list<uint32_t> operands = {},
                      int32_t extra = 0);
    // Takes this many operands, the result included, in the order written.
    Instruction& emit_plain(Handler handler, int operand_count);
    void emit_branch(Handler handler, uint32_t predicate = 0);  // takes the label
    void emit_indexed_branch(Handler handler);
    void emit_call();
    void emit_return();

private:
    struct Function {
        Word name;
        Lexer body;
        std::vector<Symbol> results, parameters;
        uint32_t return_address = 0, entry = 0;
        std::vector<uint32_t> call_sites;
        bool started = false, finished = false;
    };
    struct Jump {
        Word label;
        uint32_t from;
        int64_t table_slot;  // or -1 for the instruction's own `extra`
    };

    void read_kernel_parameters();
    void read_launch_bounds();
    std::vector<Symbol> read_function_parameters(Lexer& signature);
    Function& function_named(Word name);
    void decode_function(Function& function);
    void read_block();
    void read_directive(Word directive);
    void read_label(Word name);
    void read_instruction(Word first);
    void split_opcode();
    void resolve_jumps();

    uint32_t new_registers(uint32_t count);
    Symbol declare(Space space, const Declaration& declaration);
    Symbol look_up(Word name);
    uint32_t place_of(const Symbol& symbol);
    uint32_t bare_value();
    std::vector<Symbol> read_call_list();
    void emit_copies(const std::vector<Symbol>& to, const std::vector<Symbol>& from);

    const Definitions& definitions;
    Word opcode;
    std::vector<Word> modifiers;
    std::vector<Symbol> scope;
    std::unordered_map<Word, Symbol> module_shared;
    std::unordered_map<Register, uint32_t> constants;
    std::deque<Function> functions;

    // Of the function being read, which is null for the kernel itself.
    Function* current = nullptr;
    std::vector<Function*> callees;
    std::unordered_map<Word, uint32_t> labels;
    std::unordered_map<Word, std::vector<Word>> branch_targets;
    std::vector<Jump> jumps;
};

void add_integer_rules(Decoder::Rules& rules);
void add_bit_rules(Decoder::Rules& rules);
void add_float_rules(Decoder::Rules& rules);
void add_conversion_rules(Decoder::Rules& rules);
void add_access_rules(Decoder::Rules& rules);
void add_control_rules(Decoder::Rules& rules);
void add_warp_rules(Decoder::Rules& rules);

// Moves of control that the parser itself emits.
const Instruction* branch_unless(const Instruction* i, Register* r, Thread& thread);
const Instruction* branch_if(const Instruction* i, Register* r, Thread& thread);
const Instruction* call_function(const Instruction* i, Register* r, Thread& thread);
const Instruction* return_to_caller(const Instruction* i, Register* r, Thread& thread);
const Instruction* exit_thread(const Instruction* i, Register* r, Thread& thread);

inline Register identity(Register x) { return x; }
inline Register complement(Register x) { return ~x; }

// The handler of a function template for the instruction's type.
inline Handler pick_integer(Decoder& d, Type type, std::array<Handler, 6> handlers) {
    if (type.size < 2 || type.is_float()) d.unsupported();
    return handlers[type.size / 4 * 2 + type.is_signed()];
}
#define FOR_INTEGER(d, function)                                                               \
    pick_integer(d, d.types[0],                                                                \
                 {lift<function<uint16_t>>, lift<function<int16_t>>, lift<function<uint32_t>>, \
                  lift<function<int32_t>>, lift<function<uint64_t>>, lift<function<int64_t>>})
#define FOR_FLOAT(d, function) \
    (d.types[0].size == 4 ? lift<function<float>> : lift<function<double>>)

// Emits a float instruction whose result is of type `result`, with any rounding, `.ftz` and `.sat`.
void emit_float(Decoder& d, Handler handler, int input_count, Type input, Type result);
