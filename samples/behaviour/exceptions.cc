// C++ exceptions across modules, with a library found through $ORIGIN.
// build: mkdir -p deps && g++ -O2 -DLIBRARY -shared -fPIC $IN -o deps/libthrower.so && g++ -O2 $IN -o $OUT -Ldeps -lthrower -Wl,-rpath,'$ORIGIN/deps'
// build: clang++ -O1 -DLIBRARY -DPROGRAM -no-pie -fno-pie $IN -o $OUT
// build: g++ -O3 -DLIBRARY -DPROGRAM -static $IN -o $OUT
// harden: train
// harden: --mask-all
#include <functional>
#include <future>
#include <iostream>
#include <map>
#include <stdexcept>
#include <vector>

struct Loud {
    std::string name;
    ~Loud() { std::cout << "leaving " << name << '\n'; }
};

void call_guarded(const std::function<void()> &work, int code);

#ifdef LIBRARY
void call_guarded(const std::function<void()> &work, int code) {
    Loud guard{"library"};
    try {
        work();
    } catch (int thrown) {
        std::throw_with_nested(std::runtime_error(std::to_string(thrown + code)));
    }
}
#endif

#if !defined LIBRARY || defined PROGRAM
#include "common.h"

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    std::vector<uint8_t> secret(key, key + sizeof key);
    std::map<int, std::function<void()>> failures{
        {0, [] {}},
        {1, [&] { Loud inner{"lambda"}; throw int(secret[1]); }},
        {2, [&] { std::cout << secret.at(100 + secret[2]); }},
        {3, [&] { std::async(std::launch::async, [&] { throw double(secret[3]); }).get(); }},
    };
    for (int i = 0; i < rounds && i < 4; i++) {
        try {
            Loud outer{"main"};
            call_guarded(failures[i], secret[0]);
        } catch (const std::exception &error) {
            std::cout << "caught " << error.what() << '\n';
        } catch (double value) {
            std::cout << "caught " << value << '\n';
        }
    }
}
#endif
