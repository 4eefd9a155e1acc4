//! Copies routines that were written in assembly into a module's new code.

/// Assembles a file of position-independent routines, and declares a struct with a label for each.
///
/// The file names them with `entry NAME`, in the order of the fields. `stop_with NAME, "text"` makes one that ends the
/// program with a message, if the file has a `stopping` somewhere.
macro_rules! routines {
    ($file:literal as $prefix:literal, [$($field:ident),*], $($name:ident = $value:expr),* $(,)?) => {
        std::arch::global_asm!(
            concat!(".pushsection .rodata.tacit_", $prefix, ", \"a\""),
            ".macro entry name",
            concat!(".globl tacit_", $prefix, "_\\name"),
            concat!(".hidden tacit_", $prefix, "_\\name"),
            concat!("tacit_", $prefix, "_\\name:"),
            ".endm",
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/lower/stopping.s")),
            "entry start",
            include_str!($file),
            "entry end",
            ".purgem entry; .purgem stop_with; .purgem stopping",
            ".popsection",
            $($name = const $value,)*
        );

        /// Where each routine lies in a module's added code.
        pub struct Routines {
            $(pub $field: $crate::lower::assembler::Label,)*
        }

        impl Routines {
            pub fn emit(asm: &mut $crate::lower::assembler::Assembler) -> Self {
                unsafe extern "C" {
                    $(#[link_name = concat!("tacit_", $prefix, "_", stringify!($field))] static $field: u8;)*
                    #[link_name = concat!("tacit_", $prefix, "_start")]
                    static START: u8;
                    #[link_name = concat!("tacit_", $prefix, "_end")]
                    static END: u8;
                }
                let mut copied = &raw const START;
                let mut copy_until = |next: *const u8| {
                    let len = next.addr().checked_sub(copied.addr()).expect("the routines are listed in order");
                    // SAFETY: both are labels in one read-only section, which the file fills.
                    asm.bytes(unsafe { std::slice::from_raw_parts(copied, len) });
                    copied = next;
                    asm.label_here()
                };
                let routines = Self { $($field: copy_until(&raw const $field),)* };
                copy_until(&raw const END);
                routines
            }
        }
    };
}
pub(crate) use routines;
