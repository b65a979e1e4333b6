// Cuts PTX into words and single marks. A word keeps its dots, as in `ld.global.f32`.
#pragma once

#include <array>
#include <cstdlib>
#include <string_view>

#include "../device/fault.h"

using Word = std::string_view;

class Lexer {
public:
    uint32_t line = 1;  // of the token last taken

    explicit Lexer(const char* text) : cursor(text) { take(); }

    // Empty at the end of the text.
    Word peek() const { return upcoming; }

    Word take() {
        Word taken = upcoming;
        line = upcoming_line;
        skip_space();
        const char* start = cursor;
        while (in_word(*cursor) || (cursor[0] == ':' && cursor[1] == ':' && cursor++)) cursor++;
        if (cursor == start && *cursor) cursor++;
        upcoming = Word(start, cursor - start);
        return taken;
    }

    bool accept(Word word) {
        if (upcoming != word) return false;
        take();
        return true;
    }

    void expect(Word word) {
        Word found = take();
        if (found != word) fail("expected `" + std::string(word) + "`, but found", found);
    }

    // Takes everything up to and including `end`.
    void skip_past(Word end) {
        while (!accept(end)) {
            if (take().empty()) fail("the text ends before", end);
        }
    }

    bool at_number() const {
        return upcoming == "-" || (!upcoming.empty() && upcoming[0] >= '0' && upcoming[0] <= '9');
    }

    // An integer, or the bits of a float written in hexadecimal.
    uint64_t number() {
        bool negative = accept("-");
        Word word = take();
        bool is_float =
            word.size() > 2 && word[0] == '0' && Word("fFdD").find(word[1]) != word.npos;
        char* end;
        uint64_t value = strtoull(word.data() + 2 * is_float, &end, is_float ? 16 : 0);
        if (word.empty() || end + (*end == 'U') != word.data() + word.size()) {
            fail("expected an integer or a float in hexadecimal, but found", word);
        }
        return negative ? -value : value;
    }

    [[noreturn]] void fail(const std::string& problem, Word word) const {
        std::string message = format("PTX line %u: ", line) + problem;
        throw Fault{CUDA_ERROR_INVALID_PTX, message + " `" + std::string(word) + "`"};
    }

private:
    static bool in_word(unsigned char c) {
        static constexpr auto table = [] {
            std::array<bool, 256> table{};
            for (int c = 0; c < 26; c++) table['a' + c] = table['A' + c] = true;
            for (char c : Word("0123456789_$%.")) table[c] = true;
            return table;
        }();
        return table[c];
    }

    void skip_space() {
        while (true) {
            if (*cursor == ' ' || *cursor == '\t' || *cursor == '\r' || *cursor == '\n') {
                upcoming_line += *cursor++ == '\n';
            } else if (cursor[0] == '/' && cursor[1] == '/') {
                while (*cursor && *cursor != '\n') cursor++;
            } else if (cursor[0] == '/' && cursor[1] == '*') {
                for (cursor += 2; *cursor && !(cursor[0] == '*' && cursor[1] == '/'); cursor++) {
                    upcoming_line += *cursor == '\n';
                }
                if (*cursor) cursor += 2;
            } else {
                return;
            }
        }
    }

    const char* cursor;
    Word upcoming;
    uint32_t upcoming_line = 1;
};
