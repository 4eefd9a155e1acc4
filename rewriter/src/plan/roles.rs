//! What a module has to do with secrets.

use tacit_elf::Linkage;

use super::Knowledge;

/// How the names of libraries start that exist to handle secrets.
const CRYPTO_LIBRARIES: [&str; 14] = [
    "libcrypto.",
    "libssl.",
    "libsodium.",
    "libwolfssl.",
    "libmbedcrypto.",
    "libmbedtls.",
    "libbearssl.",
    "libgcrypt.",
    "libnettle.",
    "libhogweed.",
    "libgnutls.",
    "libfreeblpriv3.",
    "libsoftokn3.",
    "libbotan-",
];

/// Each role draws fresh masks wherever the one before it does.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Role {
    /// It only copies secrets, and saves registers that hold them.
    Bystander,
    /// Any variable is stored fresh, but only while nothing else can reach it.
    Cautious,
    /// What cannot be an atomic store is fresh with any company.
    Handler,
    /// A known crypto library. It shares no stack frame with another thread, and locks what its arithmetic works on.
    Crypto,
}

fn is_crypto_library(name: &[u8]) -> bool {
    CRYPTO_LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()))
}

impl Role {
    pub fn of(linkage: &Linkage, knowledge: Knowledge, mask_all: bool) -> Self {
        let Knowledge { trained, saw_secrets, is_for_secrets, .. } = knowledge;
        let met_secret = !trained.secret_stores.is_empty() || !trained.secret_loads.is_empty();
        // Nothing speaks for a library that training never ran.
        let is_unknown = trained.blocks.is_empty() && saw_secrets;
        // The C library copies every program's secrets, and computes on none.
        let is_suspect = !linkage.is_c_library() && (met_secret || is_unknown);
        if linkage.soname().is_some_and(is_crypto_library) {
            Self::Crypto
        } else if mask_all || is_for_secrets || is_suspect {
            // Its allocator and its locks race on words that any arithmetic may have made.
            if linkage.is_from_glibc() { Self::Cautious } else { Self::Handler }
        } else if saw_secrets && linkage.needed().any(is_crypto_library) {
            // It hands that library keys and passwords, and takes its results.
            Self::Cautious
        } else {
            Self::Bystander
        }
    }
}
