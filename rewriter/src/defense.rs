//! The defences that `harden` can apply, and which of them go together.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// In the order in which they are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Defense {
    /// Masks secret writes, after Cipherfix.
    Mask,
    /// Runs both paths of secret branches, after SeMPE.
    DualPath,
    /// Keeps secret memory from transient execution, after ConTExT.
    NonTransient,
    /// Replays the branches of crypto code, after Cassandra.
    BranchTrace,
}

impl Defense {
    /// As `--defense` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mask => "mask",
            Self::DualPath => "dual-path",
            Self::NonTransient => "non-transient",
            Self::BranchTrace => "branch-trace",
        }
    }
}

impl fmt::Display for Defense {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(self.name())
    }
}

/// Defences that can share one binary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Defenses(BTreeSet<Member>);

/// `Defense` is released, and programs match on all of it, so it can take no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Member {
    ConstantTime,
    #[serde(untagged)]
    Other(Defense),
}

impl Defenses {
    /// Fails if they cannot be combined.
    pub fn new(defenses: impl IntoIterator<Item = Defense>) -> Result<Self, Error> {
        let defenses = Self(defenses.into_iter().map(Member::Other).collect());
        if defenses.has(Defense::Mask) && defenses.has(Defense::DualPath) {
            return Err(Error::Refused(
                "dual-path cannot be combined with mask: undoing a path would rewind the mask generator and \
                 write old contents again; choose one of the two"
                    .into(),
            ));
        }
        Ok(defenses)
    }

    /// Adds the repair of secret branches, addresses and divisions, which comes before all others.
    pub fn with_constant_time(mut self) -> Result<Self, Error> {
        if self.has(Defense::DualPath) {
            return Err(Error::Refused(
                "constant-time leaves dual-path no branch to protect; choose one of the two".into(),
            ));
        }
        self.0.insert(Member::ConstantTime);
        Ok(self)
    }

    /// Whether that is one of them.
    pub fn has_constant_time(&self) -> bool {
        self.0.contains(&Member::ConstantTime)
    }

    /// Whether this is one of them.
    pub fn has(&self, defense: Defense) -> bool {
        self.0.contains(&Member::Other(defense))
    }

    pub(crate) fn without(mut self, defense: Defense) -> Self {
        self.0.remove(&Member::Other(defense));
        self
    }

    pub(crate) fn insert(&mut self, defense: Defense) {
        self.0.insert(Member::Other(defense));
    }

    /// Each of them but constant-time, in the order in which they are applied.
    pub fn iter(&self) -> impl Iterator<Item = Defense> {
        self.0
            .iter()
            .filter_map(|member| if let Member::Other(defense) = member { Some(*defense) } else { None })
    }
}

impl Default for Defenses {
    fn default() -> Self {
        Self([Member::Other(Defense::Mask)].into())
    }
}

#[cfg(test)]
mod tests {
    use super::Defense::*;
    use super::Defenses;

    #[test]
    fn only_dual_path_and_mask_exclude_each_other() {
        assert!(Defenses::new([Mask, BranchTrace, NonTransient]).is_ok());
        assert!(Defenses::new([DualPath, BranchTrace, NonTransient]).is_ok());
        assert!(Defenses::new([DualPath, Mask]).is_err());
    }
}
