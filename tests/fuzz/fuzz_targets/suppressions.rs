//! The reader of suppression files.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = tacit_report::Suppressions::default().add_bytes(bytes, "input".as_ref());
});
