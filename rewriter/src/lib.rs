//! Rewrites x86-64 ELF programs and their libraries.
