//! The rewriter, and the readers of what it adds to a file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = tacit_rewriter::rewrite_library(bytes, Default::default());
    let _ = tacit_rewriter::Origins::read(bytes);
    let _ = tacit_hints::Hints::read(bytes);
});
