//! The defences to compare, and what each claims to close.

use serde::{Deserialize, Serialize};

use crate::comparison::View;

/// The four kinds that analysis finds, then two to which any program with a secret is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Leak {
    Collision,
    Branch,
    Address,
    Latency,
    Speculation,
    Tampering,
}

impl Leak {
    pub const FOUND: [Self; 4] = [Self::Collision, Self::Branch, Self::Address, Self::Latency];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub struct Candidate {
    pub name: &'static str,
    /// For `tacit harden --defense`.
    pub defense: Option<&'static str>,
    /// For `tacit sim`.
    pub core_options: &'static [&'static str],
    pub answers: &'static [Leak],
    /// Without any of these kinds, there is nothing for it to do.
    pub needs: &'static [Leak],
}

impl Candidate {
    const fn rewriting(defense: &'static str, answers: &'static [Leak], needs: &'static [Leak]) -> Self {
        Self { name: defense, defense: Some(defense), core_options: &[], answers, needs }
    }

    const fn hardware(
        name: &'static str,
        core_options: &'static [&'static str],
        answers: &'static [Leak],
    ) -> Self {
        Self { name, defense: None, core_options, answers, needs: &[] }
    }

    /// What is compared of its runs on the model, between two secrets.
    pub fn views_on_model(&self) -> &'static [View] {
        match self {
            Self { name, .. } if *name == ORIGINAL.name => &[View::Core, View::Ciphertexts],
            Self { answers, .. } if answers.contains(&Leak::Tampering) => &[View::Ciphertexts],
            Self { defense: Some("mask"), .. } => &[],
            _ => &[View::Core],
        }
    }

    /// The options that take its place when it is to fail against tampering, if it answers that.
    pub fn tampered_without(&self) -> Option<&'static [&'static str]> {
        self.answers.contains(&Leak::Tampering).then_some(&["--memory", "unsafe"])
    }

    /// Whether today's processors enforce all of it.
    pub fn works_natively(&self) -> bool {
        matches!(self.defense, Some("mask" | "constant-time" | "constant-time,mask"))
    }
}

pub const ORIGINAL: Candidate = Candidate::hardware("original", &[], &[]);

pub const CANDIDATES: [Candidate; 12] = {
    use Leak::*;
    [
        Candidate::rewriting("mask", &[Collision], &[Collision]),
        Candidate::rewriting("constant-time", &[Branch, Address, Latency], &[Branch, Address, Latency]),
        Candidate::rewriting("constant-time,mask", &Leak::FOUND, &[Branch, Address, Latency]),
        Candidate::rewriting("dual-path", &[Branch], &[Branch]),
        Candidate::rewriting("branch-trace", &[Speculation], &[]),
        Candidate::rewriting("non-transient", &[Speculation], &[]),
        Candidate::rewriting("mask,branch-trace,non-transient", &[Collision, Speculation], &[Collision]),
        Candidate::rewriting("dual-path,branch-trace,non-transient", &[Branch, Speculation], &[Branch]),
        Candidate::hardware("--policy no-speculation", &["--policy", "no-speculation"], &[Speculation]),
        // Counter-mode encryption never repeats a ciphertext.
        Candidate::hardware("--memory wait", &["--memory", "wait"], &[Collision, Tampering]),
        Candidate::hardware("--memory poison", &["--memory", "poison"], &[Collision, Tampering]),
        Candidate {
            name: "non-transient, --memory poison",
            core_options: &["--memory", "poison"],
            ..Candidate::rewriting("non-transient", &[Collision, Speculation, Tampering], &[])
        },
    ]
};
