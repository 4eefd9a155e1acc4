//! How a symbol is spelt for users, and which spellings they may give for it.

/// What compilers and linkers append to the name of a function's copy or part.
const SUFFIXES: [&str; 8] =
    [".cold", ".constprop", ".isra", ".part", ".lto_priv", ".llvm.", ".localalias", "@"];

/// A symbol as every output shows it: demangled, and the same for each copy of the function.
pub fn source_name(symbol: &str) -> String {
    let end = SUFFIXES.iter().filter_map(|suffix| symbol.find(suffix)).filter(|&end| end > 0).min();
    let name = &symbol[..end.unwrap_or(symbol.len())];
    // The C++ demangler would read a plain `f` as the type `float`.
    let is_mangled = name.starts_with("_Z") || name.starts_with("_R");
    if is_mangled { addr2line::demangle_auto(name.into(), None).into_owned() } else { name.to_owned() }
}

/// A source name, then its shorter forms: a C++ function can be named without its parameters.
pub fn spellings(source_name: &str) -> impl Iterator<Item = &str> {
    let ends = source_name.match_indices('(').map(|(end, _)| end).filter(|&end| end > 0);
    [source_name].into_iter().chain(ends.map(|end| &source_name[..end]))
}

/// Whether a user who gives `wanted` means this symbol. That may be as outputs show it, or as the file has it.
pub fn is_named(symbol: &str, wanted: &str) -> bool {
    let is_or_is_copy =
        symbol.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    is_or_is_copy || spellings(&source_name(symbol)).any(|spelling| spelling == wanted)
}

/// Sorts the aliases of one function so that the best-known comes first.
pub fn rank(symbol: &[u8]) -> impl Ord + use<> {
    (symbol.starts_with(b"_"), symbol.len(), symbol.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_answers_to_what_outputs_call_it() {
        for symbol in
            ["sign", "sign.isra.0", "_ZN6crypto4signEPKci.cold", "_ZN4ring4sign17h0123456789abcdefE", "f"]
        {
            assert!(is_named(symbol, &source_name(symbol)) && is_named(symbol, symbol), "{symbol}");
        }
        assert_eq!(source_name("_ZN6crypto4signEPKci"), "crypto::sign(char const*, int)");
        assert_eq!(source_name("_ZN4ring4sign17h0123456789abcdefE"), "ring::sign");
        assert!(is_named("_ZN6crypto4signEPKci", "crypto::sign"));
        assert!(!is_named("sign_init", "sign") && !is_named("_ZN6crypto4signEPKci", "sign"));
    }
}
