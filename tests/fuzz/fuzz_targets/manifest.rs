//! The reader of a hardened folder's manifest.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = tacit_rewriter::Manifest::from_bytes(bytes, "input".as_ref());
});
