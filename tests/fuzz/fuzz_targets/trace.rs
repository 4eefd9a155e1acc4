//! The reader of write traces, and their comparison.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(trace) = tacit_writes::Trace::from_bytes(bytes, "input".as_ref()) {
        let _ = tacit_writes::compare([&trace, &trace], true);
    }
});
