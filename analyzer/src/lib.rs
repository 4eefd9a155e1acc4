//! Byte-level taint analysis of a traced program.
