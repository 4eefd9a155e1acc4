//! The reader of profiles.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = tacit_profile::Profile::from_bytes(bytes, "input".as_ref());
});
