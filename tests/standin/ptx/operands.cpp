// The parts of one instruction: its modifiers, and the names and numbers that it works on.
#include <algorithm>

#include "decoder.h"

namespace {

int special_register(Word name) {
    static constexpr std::pair<Word, Special> vectors[] = {
        {"%tid", tid}, {"%ctaid", ctaid}, {"%ntid", ntid}, {"%nctaid", nctaid}};
    static constexpr std::pair<Word, Special> scalars[] = {
        {"%laneid", laneid},
        {"%warpid", warpid},
        {"%dynamic_smem_size", dynamic_smem_size},
        {"_", sink}};
    for (auto [stem, place] : vectors) {
        if (name.size() != stem.size() + 2 || name.substr(0, stem.size()) != stem) continue;
        if (name.back() >= 'x' && name.back() <= 'z') return place + name.back() - 'x';
    }
    for (auto [whole, place] : scalars) {
        if (name == whole) return place;
    }
    return -1;
}

}  // namespace

bool Decoder::has(Word modifier) {
    auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    if (found == modifiers.end()) return false;
    modifiers.erase(found);
    return true;
}

int Decoder::choice(std::initializer_list<Word> options) {
    for (const Word* option = options.begin(); !modifiers.empty() && option != options.end();
         option++) {
        if (has(*option)) return option - options.begin();
    }
    return -1;
}

int Decoder::required_choice(std::initializer_list<Word> options) {
    int index = choice(options);
    if (index < 0) unsupported();
    return index;
}

void Decoder::ignore_prefixed(Word prefix) {
    auto matches = [&](Word modifier) { return modifier.substr(0, prefix.size()) == prefix; };
    modifiers.erase(std::remove_if(modifiers.begin(), modifiers.end(), matches), modifiers.end());
}

void Decoder::require_target(int target) {
    if (definitions.target < target) lexer.fail(format("sm_%d is needed for", target), opcode);
}

uint32_t Decoder::new_registers(uint32_t count) {
    return std::exchange(kernel.register_count, kernel.register_count + count);
}

uint32_t Decoder::constant(Register bits) {
    auto [entry, is_new] = constants.try_emplace(bits, kernel.register_count);
    if (is_new) kernel.constants.emplace_back(new_registers(1), bits);
    return entry->second;
}

Symbol Decoder::declare(Space space, const Declaration& declaration) {
    auto [name, type, alignment, wide_size] = declaration;
    if (wide_size > 512 << 10) lexer.fail("more than 512 KB in", name);
    uint32_t size = wide_size, words = (size + 7) / 8;
    if (space == Space::call_parameter) return {name, space, new_registers(words), size};

    uint32_t& total = space == Space::parameter ? kernel.parameter_size
                      : space == Space::shared  ? kernel.shared_size
                                                : kernel.local_size;
    uint32_t offset = (total + alignment - 1) / alignment * alignment;
    if (size) total = offset + size;
    if (space == Space::parameter) {
        kernel.parameters.push_back({offset, size});
        return {name, space, offset, size};
    }

    std::vector<Variable>& variables = space == Space::shared ? kernel.shared : kernel.local;
    for (const Variable& variable : variables) {
        if (variable.is_dynamic && !size) return {name, space, variable.address, 0};
    }
    // It is aligned as much as it asks, and no more.
    uint32_t address = (variables.size() + 1) << Variable::address_bits | alignment;
    uint32_t first_register = space == Space::local ? new_registers(words) : 0;
    variables.push_back({std::string(name), address, size, first_register, size == 0});
    return {name, space, address, size};
}

Symbol Decoder::look_up(Word name) {
    size_t stem_size = name.size();
    uint32_t number = 0;
    while (stem_size && name[stem_size - 1] >= '0' && name[stem_size - 1] <= '9') stem_size--;
    for (char digit : name.substr(stem_size)) number = number * 10 + digit - '0';
    Word stem = name.substr(0, stem_size);

    for (auto symbol = scope.rbegin(); symbol != scope.rend(); ++symbol) {
        if (symbol->space != Space::registers || !symbol->size) {
            if (symbol->name == name) return *symbol;
        } else if (symbol->name == stem && stem != name && number < symbol->size) {
            return {name, Space::registers, symbol->place + number, 0};
        }
    }
    if (int place = special_register(name); place >= 0) {
        return {name, Space::registers, static_cast<uint64_t>(place), 0};
    }
    if (name == "WARP_SZ") return {name, Space::registers, constant(32), 0};
    if (auto found = definitions.variables.find(name); found != definitions.variables.end()) {
        return found->second;
    }
    auto found = definitions.shared.find(name);
    if (found == definitions.shared.end()) lexer.fail("unknown name", name);
    if (!module_shared.count(name)) module_shared[name] = declare(Space::shared, found->second);
    return module_shared[name];
}

// The register that holds a symbol's value, which for a variable is its address.
uint32_t Decoder::place_of(const Symbol& symbol) {
    if (symbol.space == Space::call_parameter) lexer.fail("unsupported address of", symbol.name);
    return symbol.space == Space::registers ? symbol.place : constant(symbol.place);
}

uint32_t Decoder::bare_value() {
    if (lexer.at_number()) return constant(lexer.number());
    if (lexer.accept("!")) {
        uint32_t negated = new_registers(1);
        emit(lift<complement>, {negated, bare_value()});
        return negated;
    }
    Symbol symbol = look_up(lexer.take());
    if (symbol.space != Space::registers && lexer.accept("+")) symbol.place += lexer.number();
    return place_of(symbol);
}

uint32_t Decoder::value() {
    uint32_t place = bare_value();
    lexer.accept(",");
    return place;
}

std::pair<uint32_t, uint32_t> Decoder::value_and_predicate() {
    uint32_t first = value();
    return {first, lexer.accept("|") ? value() : Special::sink};
}

Registers Decoder::values() {
    if (!lexer.accept("{")) return {{value()}, 1};
    Registers registers = {};
    while (!lexer.accept("}")) {
        if (registers.count == 4) unsupported();
        registers.places[registers.count++] = value();
    }
    lexer.accept(",");
    return registers;
}

Address Decoder::address() {
    lexer.expect("[");
    Address address = {};
    if (lexer.at_number()) {
        address.base = constant(lexer.number());
    } else {
        Symbol symbol = look_up(lexer.take());
        if (symbol.space != Space::registers) address.symbol = symbol;
        if (symbol.space != Space::call_parameter) address.base = place_of(symbol);
    }
    if (lexer.accept("+") || lexer.peek() == "-") {
        int64_t offset = lexer.number();
        address.offset = offset;
        if (address.offset != offset) lexer.fail("an offset of more than 32 bits in", opcode);
    }
    lexer.expect("]");
    lexer.accept(",");
    return address;
}

Instruction& Decoder::emit(Handler handler, std::initializer_list<uint32_t> operands,
                           int32_t extra) {
    Instruction instruction = {handler, {}, extra, lexer.line};
    std::copy(operands.begin(), operands.end(), instruction.operands);
    return kernel.code.emplace_back(instruction);
}

Instruction& Decoder::emit_plain(Handler handler, int operand_count) {
    uint32_t places[6] = {};
    for (int index = 0; index < operand_count; index++) places[index] = value();
    Instruction& instruction = emit(handler);
    std::copy_n(places, 6, instruction.operands);
    return instruction;
}
