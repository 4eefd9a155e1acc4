//! Finds the few functions that must do something before their first instruction.

use tacit_elf::{Image, Linkage, Symbol};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prelude {
    /// It may be the first of its module to run, so it checks that the process has masks.
    RequireRuntime,
    /// It looks up the symbol at its first argument, which may be a return address in the copy.
    OriginalAddress,
    /// It does that for an array of addresses.
    OriginalAddresses,
}

/// The addresses of a module's functions that need one. The program starts in the runtime, and needs no check.
pub fn find(image: &Image, linkage: &Linkage, is_program: bool) -> Vec<(u64, Prelude)> {
    let is_function = |symbol: &&Symbol| symbol.is_function && symbol.is_defined;
    let exported = || linkage.symbols.iter().filter(is_function);
    let mut first = Vec::new();
    if !is_program {
        match linkage.first_initialiser(image) {
            Some(initialiser) => first.push(initialiser),
            // The loader's own functions run only after its entry point, and keep the flags.
            None if linkage.is_c_library() => {}
            None => first.extend(exported().map(|symbol| symbol.address)),
        }
        first.extend(exported().filter(|symbol| symbol.is_resolver).map(|symbol| symbol.address));
        first.extend(linkage.resolvers.iter().chain([&image.entry()]));
    }
    let looks_up = |symbol: &Symbol| match symbol.name {
        b"dladdr" | b"dladdr1" => Some((symbol.address, Prelude::OriginalAddress)),
        b"backtrace_symbols" | b"backtrace_symbols_fd" => Some((symbol.address, Prelude::OriginalAddresses)),
        _ => None,
    };
    let lookups = exported().filter(|_| linkage.is_from_glibc()).filter_map(looks_up);
    first.into_iter().map(|address| (address, Prelude::RequireRuntime)).chain(lookups).collect()
}
