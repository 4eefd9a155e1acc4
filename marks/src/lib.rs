//! Tells `tacit analyze` which values of a Rust program are secret, as `tacit.h` does for C.
//!
//! Each mark is one NOP, so the calls can stay in a release build. On other processors than x86-64 they are nothing.
//!
//! ```
//! let mut key = [7u8; 32];
//! tacit_marks::classify(&mut key);
//! let difference = key.iter().fold(0, |all, byte| all | (byte ^ 7));
//! assert!(tacit_marks::public(difference == 0));
//! ```

#![no_std]

/// `nop [rdi + rsi + "TAC?"]`, where the letter says which mark it is.
fn mark<const LETTER: u8, T: ?Sized>(value: &mut T) {
    let (len, pointer) = (size_of_val(value), core::ptr::from_mut(value).cast::<u8>());
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a NOP touches nothing. The compiler must assume that it changes the value, and so loads that again.
    unsafe {
        core::arch::asm!(
            ".byte 0x0f, 0x1f, 0x84, 0x37, 0x54, 0x41, 0x43, {letter}",
            letter = const LETTER, in("rdi") pointer, in("rsi") len, options(nostack, preserves_flags)
        );
    }
    let _ = (len, pointer);
}

/// From here on the value's own bytes are secret, and so is everything computed from them.
///
/// Pointers are not followed: for a `Vec` or a `Box`, pass `&mut key[..]` or `&mut *key`.
pub fn classify<T: ?Sized>(value: &mut T) {
    mark::<b'S', T>(value);
}

/// From here on the value's own bytes are public: a ciphertext, a signature or a public key, say.
pub fn declassify<T: ?Sized>(value: &mut T) {
    mark::<b'P', T>(value);
}

/// Returns its argument, as a secret.
pub fn secret<T>(mut value: T) -> T {
    classify(&mut value);
    value
}

/// Returns its argument, as a public value.
pub fn public<T>(mut value: T) -> T {
    declassify(&mut value);
    value
}
