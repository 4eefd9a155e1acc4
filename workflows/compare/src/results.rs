//! The parts of other commands' JSON that a comparison rests on. A key that is missing is an error, never zero.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Error;
use crate::candidates::Leak;

/// A list of which only the length matters.
pub type Items = Vec<IgnoredAny>;

/// Of `tacit report`.
#[derive(Deserialize)]
pub struct Report {
    pub findings: Vec<Finding>,
}

#[derive(Deserialize)]
pub struct Finding {
    pub kind: Leak,
}

/// Of `tacit harden --summary`.
#[derive(Deserialize)]
pub struct Summary {
    modules: Vec<MaskedModule>,
    #[serde(rename = "dual-path")]
    dual_path: Option<DualPath>,
    #[serde(rename = "constant-time")]
    constant_time: Option<ConstantTime>,
    pub unprotected: Vec<String>,
}

#[derive(Deserialize)]
struct MaskedModule {
    unmasked_accesses: Items,
}

#[derive(Deserialize)]
struct DualPath {
    unprotected: Items,
}

#[derive(Deserialize)]
struct ConstantTime {
    unprotected: Vec<Finding>,
}

/// Of `tacit sim --stats`.
#[derive(Deserialize)]
pub struct Statistics {
    pub core: String,
    pub cycles: u64,
}

/// Of `tacit diff`.
#[derive(Deserialize)]
pub struct Diff {
    pub sites: Items,
}

impl Summary {
    /// How many sites of a kind the defence says that it could not protect.
    pub fn unprotected_sites(&self, kind: Leak) -> Result<usize, Error> {
        match (kind, &self.dual_path, &self.constant_time) {
            (Leak::Collision, ..) if !self.modules.is_empty() => {
                Ok(self.modules.iter().map(|module| module.unmasked_accesses.len()).sum())
            }
            (Leak::Branch, Some(dual_path), _) => Ok(dual_path.unprotected.len()),
            (Leak::Branch | Leak::Address | Leak::Latency, _, Some(repairs)) => {
                Ok(repairs.unprotected.iter().filter(|it| it.kind == kind).count())
            }
            _ => Err(Error::Failed(format!("its summary does not say which {} sites are left", kind.name()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(json: &str, kind: Leak) -> Option<usize> {
        serde_json::from_str::<Summary>(json).ok()?.unprotected_sites(kind).ok()
    }

    #[test]
    fn a_summary_that_does_not_count_a_kind_closes_none_of_it() {
        let whole = r#"{"modules": [{"unmasked_accesses": [{}, {}]}], "dual-path": {"unprotected": [{}]}, "unprotected": []}"#;
        assert_eq!([left(whole, Leak::Collision), left(whole, Leak::Branch)], [Some(2), Some(1)]);
        assert_eq!(left(&whole.replace("unmasked_accesses", "renamed"), Leak::Collision), None);
        assert_eq!(left(&whole.replace("dual-path", "renamed"), Leak::Branch), None);
        assert_eq!(left(r#"{"modules": [], "unprotected": []}"#, Leak::Collision), None);
        assert_eq!(left(whole, Leak::Address), None);
    }
}
