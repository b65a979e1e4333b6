// The structure of a kernel: signatures, scopes, labels and calls.
#include <algorithm>

#include "decoder.h"

namespace {

constexpr uint32_t max_parameter_size = 4096, max_static_shared_size = 48 << 10;

// A name that both floats and integers use has its float rule in the first table.
const Decoder::Rule* find_rule(Word operation, Type type) {
    static const auto& tables = *[] {
        auto* tables = new std::array<Decoder::Rules, 2>;
        add_float_rules((*tables)[0]);
        for (auto add : {add_integer_rules, add_bit_rules, add_conversion_rules, add_access_rules,
                         add_control_rules, add_warp_rules}) {
            add((*tables)[1]);
        }
        return tables;
    }();
    for (size_t table = type.is_float() ? 0 : 1; table < 2; table++) {
        auto found = tables[table].find(operation);
        if (found != tables[table].end()) return &found->second;
    }
    return nullptr;
}

}  // namespace

void Decoder::decode_kernel() {
    read_kernel_parameters();
    read_launch_bounds();
    lexer.expect("{");
    read_block();
    emit(exit_thread);
    resolve_jumps();
    for (Function* callee : std::exchange(callees, {})) decode_function(*callee);

    for (const Function& function : functions) {
        for (uint32_t site : function.call_sites) kernel.code[site].extra = function.entry - site;
    }
    if (kernel.shared_size > max_static_shared_size) {
        lexer.fail(format("%u bytes of static shared memory, over 48 KB, in", kernel.shared_size),
                   kernel.name);
    }
}

void Decoder::read_kernel_parameters() {
    if (!lexer.accept("(") || lexer.accept(")")) return;
    do {
        lexer.expect(".param");
        scope.push_back(declare(Space::parameter, read_declaration(lexer)));
    } while (lexer.accept(","));
    lexer.expect(")");
    if (kernel.parameter_size > max_parameter_size) {
        lexer.fail(format("%u bytes of parameters, over 4 KB, in", kernel.parameter_size),
                   kernel.name);
    }
}

void Decoder::read_launch_bounds() {
    while (lexer.peek() != "{") {
        Word directive = lexer.take();
        if (directive == ".maxntid" || directive == ".reqntid") {
            uint32_t shape[3] = {1, 1, 1};
            int axis = 0;
            do {
                shape[axis++] = lexer.number();
            } while (axis < 3 && lexer.accept(","));
            kernel.max_threads = std::min(1024u, shape[0] * shape[1] * shape[2]);
            if (directive == ".reqntid") std::copy_n(shape, 3, kernel.required_threads);
        } else if (directive == ".minnctapersm" || directive == ".maxnreg") {
            lexer.number();
        } else {
            lexer.fail("unsupported directive", directive);
        }
    }
}

std::vector<Symbol> Decoder::read_function_parameters(Lexer& signature) {
    std::vector<Symbol> symbols;
    if (!signature.accept("(") || signature.accept(")")) return symbols;
    do {
        signature.expect(".param");
        symbols.push_back(declare(Space::call_parameter, read_declaration(signature)));
    } while (signature.accept(","));
    signature.expect(")");
    return symbols;
}

Decoder::Function& Decoder::function_named(Word name) {
    for (Function& function : functions) {
        if (function.name == name) return function;
    }
    auto found = definitions.functions.find(name);
    if (found == definitions.functions.end()) lexer.fail("nothing defines the function", name);
    Function& function = functions.emplace_back(Function{name, found->second});
    function.results = read_function_parameters(function.body);
    function.body.expect(name);
    function.parameters = read_function_parameters(function.body);
    function.body.accept(".noreturn");
    function.body.expect("{");
    function.return_address = new_registers(1);
    return function;
}

void Decoder::decode_function(Function& function) {
    if (function.finished) return;
    if (function.started) function.body.fail("unsupported recursion in", function.name);
    function.started = true;
    function.entry = kernel.code.size();
    current = &function;
    lexer = function.body;
    scope = function.parameters;
    scope.insert(scope.end(), function.results.begin(), function.results.end());
    read_block();
    emit_return();
    resolve_jumps();
    for (Function* callee : std::exchange(callees, {})) decode_function(*callee);
    function.finished = true;
}

void Decoder::read_block() {
    size_t outer_size = scope.size();
    for (Word word = lexer.take(); word != "}"; word = lexer.take()) {
        if (word.empty()) lexer.fail("the text ends before", "}");
        if (word == "{") {
            read_block();
        } else if (word[0] == '.') {
            read_directive(word);
        } else if (lexer.accept(":")) {
            read_label(word);
        } else if (word != ";") {
            read_instruction(word);
        }
    }
    scope.resize(outer_size);
}

void Decoder::read_directive(Word directive) {
    if (directive == ".pragma") return lexer.skip_past(";");
    if (directive == ".reg" || directive.substr(0, 5) == ".reg.") {
        Word type = directive == ".reg" ? lexer.take() : directive.substr(4);
        if (type.empty() || !type_named(type.substr(1)).kind) lexer.fail("unsupported type", type);
        do {
            Word name = lexer.take();
            uint32_t count = lexer.accept("<") ? lexer.number() : 0;
            if (count) lexer.expect(">");
            scope.push_back({name, Space::registers, new_registers(std::max(count, 1u)), count});
        } while (lexer.accept(","));
    } else if (directive == ".local") {
        scope.push_back(declare(Space::local, read_declaration(lexer)));
    } else if (directive == ".shared") {
        scope.push_back(declare(Space::shared, read_declaration(lexer)));
    } else if (directive == ".param") {
        scope.push_back(declare(Space::call_parameter, read_declaration(lexer)));
    } else {
        lexer.fail("unsupported directive", directive);
    }
    lexer.expect(";");
}

void Decoder::read_label(Word name) {
    if (lexer.accept(".branchtargets")) {
        do {
            branch_targets[name].push_back(lexer.take());
        } while (lexer.accept(","));
        lexer.expect(";");
    } else if (!labels.emplace(name, kernel.code.size()).second) {
        lexer.fail("a second label named", name);
    }
}

void Decoder::read_instruction(Word first) {
    bool is_guarded = first == "@";
    bool is_negated = is_guarded && lexer.accept("!");
    uint32_t predicate = is_guarded ? bare_value() : 0;
    opcode = is_guarded ? lexer.take() : first;
    split_opcode();

    if (is_guarded && operation == "bra") {
        has("uni");
        emit_branch(is_negated ? branch_unless : branch_if, predicate);
    } else {
        size_t guard = kernel.code.size();
        if (is_guarded) emit(is_negated ? branch_if : branch_unless, {predicate});
        const Rule* rule = find_rule(operation, types[0]);
        if (!rule) unsupported();
        (*rule)(*this);
        if (is_guarded) kernel.code[guard].extra = kernel.code.size() - guard;
    }
    if (!modifiers.empty()) unsupported();
    lexer.expect(";");
}

void Decoder::split_opcode() {
    modifiers.clear();
    std::fill_n(types, 4, Type{});
    size_t end = opcode.find('.'), type_count = 0;
    operation = opcode.substr(0, end);
    while (end != opcode.npos) {
        size_t start = end + 1;
        end = opcode.find('.', start);
        Word part = opcode.substr(start, end - start);
        if (Type type = type_named(part); type.kind && type_count < 4) {
            types[type_count++] = type;
        } else {
            modifiers.push_back(part);
        }
    }
}

void Decoder::emit_branch(Handler handler, uint32_t predicate) {
    jumps.push_back({lexer.take(), static_cast<uint32_t>(kernel.code.size()), -1});
    emit(handler, {predicate});
}

void Decoder::emit_indexed_branch(Handler handler) {
    uint32_t index = value(), here = kernel.code.size();
    Word name = lexer.take();
    const std::vector<Word>& targets = branch_targets[name];
    if (targets.empty()) lexer.fail("no branch targets are named", name);
    emit(handler, {index, static_cast<uint32_t>(targets.size())}, kernel.tables.size());
    for (Word label : targets) {
        jumps.push_back({label, here, static_cast<int64_t>(kernel.tables.size())});
        kernel.tables.push_back(0);
    }
}

void Decoder::resolve_jumps() {
    for (auto [label, from, slot] : std::exchange(jumps, {})) {
        auto found = labels.find(label);
        if (found == labels.end()) lexer.fail("no label is named", label);
        if (slot < 0) kernel.code[from].extra = found->second - from;
        if (slot >= 0) kernel.tables[slot] = found->second - from;
    }
    labels.clear();
    branch_targets.clear();
}

std::vector<Symbol> Decoder::read_call_list() {
    std::vector<Symbol> symbols;
    if (!lexer.accept("(")) return symbols;
    while (!lexer.accept(")")) {
        symbols.push_back(look_up(lexer.take()));
        if (symbols.back().space != Space::call_parameter) unsupported();
        lexer.accept(",");
    }
    lexer.accept(",");
    return symbols;
}

void Decoder::emit_copies(const std::vector<Symbol>& to, const std::vector<Symbol>& from) {
    if (to.size() != from.size()) lexer.fail("the signature does not match this", opcode);
    for (size_t index = 0; index < to.size(); index++) {
        if (to[index].size != from[index].size) lexer.fail("the wrong size for", to[index].name);
        uint32_t target = to[index].place, source = from[index].place;
        for (uint32_t word = 0; word * 8 < to[index].size; word++) {
            emit(lift<identity>, {target + word, source + word});
        }
    }
}

void Decoder::emit_call() {
    std::vector<Symbol> results = read_call_list();
    Function& function = function_named(lexer.take());
    lexer.accept(",");
    emit_copies(function.parameters, read_call_list());
    function.call_sites.push_back(kernel.code.size());
    emit(call_function, {function.return_address});
    emit_copies(results, function.results);
    callees.push_back(&function);
}

void Decoder::emit_return() {
    current ? emit(return_to_caller, {current->return_address}) : emit(exit_thread);
}
