// The top level of a module: its header, its variables, and where its functions are.
#include "module.h"

#include "decoder.h"

namespace {

void skip_body(Lexer& lexer) {
    for (int depth = 1; depth > 0;) {
        Word token = lexer.take();
        if (token.empty()) lexer.fail("the text ends before", "}");
        depth += (token == "{") - (token == "}");
    }
}

// Passes over a function. Gives its name, or nothing if it is only declared here.
Word skip_function(Lexer& lexer) {
    if (lexer.accept("(")) lexer.skip_past(")");
    Word name = lexer.take();
    while (!lexer.accept("{")) {
        if (lexer.accept(";")) return {};
        if (lexer.take().empty()) lexer.fail("the text ends within", name);
    }
    skip_body(lexer);
    return name;
}

std::vector<uint8_t> read_initialiser(Lexer& lexer, Type type) {
    std::vector<uint8_t> bytes;
    bool is_list = lexer.accept("{");
    do {
        uint64_t number = lexer.number();
        for (int byte = 0; byte < type.size; byte++) bytes.push_back(number >> 8 * byte);
    } while (is_list && lexer.accept(","));
    if (is_list) lexer.expect("}");
    return bytes;
}

int read_target(Lexer& lexer, int capability) {
    Word name = lexer.take();
    if (name.substr(0, 3) != "sm_") lexer.fail("unknown target", name);
    int target = atoi(name.data() + 3);
    if (target > capability || (name.back() == 'a' && target != capability)) {
        lexer.fail(format("a device of sm_%d cannot run the target", capability), name);
    }
    return target;
}

}  // namespace

Type type_named(Word word) {
    if (word == "pred") return {'p', 1};
    if (word.size() < 2 || word.size() > 3 || Word("bsuf").find(word[0]) == word.npos) return {};
    Word bits = word.substr(1);
    uint8_t size = bits == "32" ? 4 : bits == "64" ? 8 : bits == "16" ? 2 : bits == "8" ? 1 : 0;
    if (size == 0 || (word[0] == 'f' && size < 4)) return {};
    return {word[0], size};
}

Declaration read_declaration(Lexer& lexer) {
    Declaration declaration;
    bool describes_pointee = false;
    while (lexer.peek().substr(0, 1) == ".") {
        Word word = lexer.take();
        describes_pointee |= word.substr(0, 4) == ".ptr";
        if (Type type = type_named(word.substr(1)); type.kind) {
            declaration.type = type;
        } else if (describes_pointee) {
            if (lexer.at_number()) lexer.number();
        } else if (word == ".align") {
            declaration.alignment = lexer.number();
        } else {
            lexer.fail("unsupported type or attribute", word);
        }
    }
    declaration.name = lexer.take();
    if (!declaration.type.kind) lexer.fail("no type is given for", declaration.name);
    if (!declaration.alignment) declaration.alignment = declaration.type.size;
    declaration.size = declaration.type.size;
    while (lexer.accept("[")) {
        declaration.size *= lexer.peek() == "]" ? 0 : lexer.number();
        lexer.expect("]");
    }
    return declaration;
}

void Module::load(const char* text, int device, int capability) {
    Definitions definitions;
    std::vector<Lexer> entries;
    size_t constant_size = 0;
    Lexer lexer(text);
    if (!lexer.accept(".version")) lexer.fail("PTX must start with", ".version");
    lexer.take();
    lexer.expect(".target");
    definitions.target = read_target(lexer, capability);
    lexer.expect(".address_size");
    lexer.expect("64");

    while (!lexer.peek().empty()) {
        bool is_external = lexer.accept(".extern");
        if (!lexer.accept(".visible")) lexer.accept(".weak");
        Word directive = lexer.take();
        if (directive == ".entry" || directive == ".func") {
            Lexer start = lexer;
            Word name = skip_function(lexer);
            if (name.empty()) continue;
            if (directive == ".entry") entries.push_back(start);
            if (directive == ".func") definitions.functions.emplace(name, start);
        } else if (directive == ".shared") {
            Declaration declaration = read_declaration(lexer);
            if (is_external) declaration.size = 0;
            definitions.shared.emplace(declaration.name, declaration);
            lexer.expect(";");
        } else if (directive == ".global" || directive == ".const") {
            Declaration declaration = read_declaration(lexer);
            std::string name(declaration.name);
            if (is_external) lexer.fail("nothing defines", name);
            if (variables.count(name)) lexer.fail("a second definition of", name);
            std::vector<uint8_t> bytes;
            if (lexer.accept("=")) bytes = read_initialiser(lexer, declaration.type);
            if (declaration.size) bytes.resize(declaration.size);
            lexer.expect(";");

            Space space = directive == ".const" ? Space::constant : Space::global;
            if (space == Space::constant && (constant_size += bytes.size()) > 65536) {
                lexer.fail("more than 64 KB of constants, with", name);
            }
            Allocation& home =
                memory.allocate(Allocation::Kind::module_variable, device, bytes.size());
            std::copy(bytes.begin(), bytes.end(), home.bytes);
            variables[name] = &home;
            definitions.variables[declaration.name] = {declaration.name, space, home.base,
                                                       static_cast<uint32_t>(home.size)};
        } else if (directive == ".pragma") {
            lexer.skip_past(";");
        } else {
            lexer.fail("unsupported directive", directive);
        }
    }

    for (Lexer& entry : entries) {
        std::string name(entry.take());
        if (kernels.count(name)) entry.fail("a second definition of", name);
        kernels[name].name = name;
        Decoder(kernels[name], definitions, entry).decode_kernel();
    }
}

void Module::release_variables() {
    for (auto& [name, allocation] : variables) memory.release(*allocation);
    variables.clear();
}
