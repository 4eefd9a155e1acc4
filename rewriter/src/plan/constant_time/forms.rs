//! Numbers and addresses as a public start plus a bounded offset.

use super::steps::StepId;
use crate::facts::Gpr;

/// A range of more than this many values is as good as none.
pub const WIDEST: i64 = 1 << 16;
const MOST_ALTERNATIVES: usize = 4;
const MOST_TERMS: usize = 3;
/// Nothing larger is followed, so that no sum or product overflows.
const LARGEST: i64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Register(u8),
    /// Eight bytes at this height on the stack.
    Slot(i64),
    /// Eight bytes at this address of the module.
    Static(u64),
}

impl From<Gpr> for Holder {
    fn from(register: Gpr) -> Self {
        Self::Register(register.0)
    }
}

/// A value that is taken to be public, and that the new code notes down as it passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capture {
    pub step: StepId,
    pub is_after: bool,
    pub holder: Holder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Term {
    /// The module's address zero.
    Module,
    /// The stack's height zero.
    Frame,
    Captured(Capture),
}

/// The sum of some terms, each times a factor, and of a number from `least` to `most`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Form {
    pub terms: Vec<(Term, i64)>,
    pub least: i64,
    pub most: i64,
    /// The number is `least` plus a multiple of this.
    pub stride: i64,
    /// The bounds rest on a pattern that the code only resembles.
    pub is_guess: bool,
}

fn divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { divisor(b, a % b) }
}

impl Form {
    pub fn number(least: i64, most: i64) -> Self {
        Self { least, most, stride: i64::from(least != most), ..Self::default() }
    }

    pub fn at(term: Term, offset: i64) -> Self {
        Self { terms: vec![(term, 1)], ..Self::number(offset, offset) }
    }

    /// Any index.
    pub fn wide() -> Self {
        Self::number(0, u32::MAX.into())
    }

    pub fn is_wide(&self) -> bool {
        self.most - self.least > WIDEST
    }

    pub fn is_fixed(&self) -> bool {
        self.least == self.most
    }

    pub fn constant(&self) -> Option<i64> {
        (self.terms.is_empty() && self.is_fixed()).then_some(self.least)
    }

    /// Its offset, if it is one fixed place in the module or the frame.
    pub fn fixed_in(&self, term: Term) -> Option<i64> {
        (self.terms == [(term, 1)] && self.is_fixed()).then_some(self.least)
    }

    pub fn captures(&self) -> impl Iterator<Item = Capture> {
        self.terms
            .iter()
            .filter_map(|term| if let Term::Captured(capture) = term.0 { Some(capture) } else { None })
    }

    fn checked(self) -> Option<Self> {
        (-LARGEST <= self.least && self.most <= LARGEST && self.terms.len() <= MOST_TERMS).then_some(self)
    }

    pub fn plus(&self, other: &Self) -> Option<Self> {
        Self {
            terms: [&self.terms[..], &other.terms].concat(),
            least: self.least.checked_add(other.least)?,
            most: self.most.checked_add(other.most)?,
            stride: divisor(self.stride, other.stride),
            is_guess: self.is_guess || other.is_guess,
        }
        .checked()
    }

    pub fn times(&self, factor: i64) -> Option<Self> {
        let is_scalable = factor == 1 || self.captures().count() == self.terms.len();
        let ends = [self.least.checked_mul(factor)?, self.most.checked_mul(factor)?];
        let scaled = |&(term, own): &(Term, i64)| {
            Some((term, own.checked_mul(factor).filter(|it| it.abs() <= WIDEST)?))
        };
        let form = Self {
            terms: self.terms.iter().map(scaled).collect::<Option<_>>()?,
            least: ends[0].min(ends[1]),
            most: ends[0].max(ends[1]),
            stride: self.stride.checked_mul(factor.checked_abs()?)?,
            is_guess: self.is_guess,
        };
        form.checked().filter(|_| is_scalable)
    }

    /// One form for both, unless that would span much that neither does.
    fn hull(&self, other: &Self) -> Option<Self> {
        const NEAR: i64 = 256;
        let (least, most) = (self.least.min(other.least), self.most.max(other.most));
        let gap = self.least.max(other.least) - self.most.min(other.most);
        let stride = divisor(divisor(self.stride, other.stride), self.least - other.least);
        (self.terms == other.terms && (self.terms.is_empty() || gap <= NEAR)).then(|| Self {
            terms: self.terms.clone(),
            least,
            most,
            stride,
            is_guess: self.is_guess || other.is_guess,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Unknown,
    /// Only so many low bytes are known.
    Low(usize, Form),
    /// One of these.
    Among(Vec<Form>),
}

impl From<Option<Form>> for Value {
    fn from(form: Option<Form>) -> Self {
        form.map_or(Self::Unknown, Self::from)
    }
}

impl From<Form> for Value {
    fn from(form: Form) -> Self {
        Self::Among(vec![form])
    }
}

impl Value {
    pub fn forms(&self) -> &[Form] {
        if let Self::Among(forms) = self { forms } else { &[] }
    }

    pub fn single(&self) -> Option<&Form> {
        if let [form] = self.forms() { Some(form) } else { None }
    }

    /// Its form, if it is a plain number.
    pub fn number(&self) -> Option<&Form> {
        self.single().filter(|form| form.terms.is_empty())
    }

    pub fn constant(&self) -> Option<i64> {
        self.single()?.constant()
    }

    pub fn map(&self, change: impl Fn(&Form) -> Option<Form>) -> Self {
        Self::among(self.forms().iter().map(change))
    }

    pub fn among(forms: impl Iterator<Item = Option<Form>>) -> Self {
        let mut all: Vec<Form> = Vec::new();
        for form in forms {
            let Some(form) = form else { return Self::Unknown };
            match all.iter_mut().find_map(|known| Some((known.hull(&form)?, known))) {
                Some((both, known)) => *known = both,
                None => all.push(form),
            }
        }
        if (1..=MOST_ALTERNATIVES).contains(&all.len()) { Self::Among(all) } else { Self::Unknown }
    }

    pub fn or(&self, other: &Self) -> Self {
        match (self, other) {
            _ if self == other => self.clone(),
            (Self::Among(ours), Self::Among(theirs)) => {
                Self::among(ours.iter().chain(theirs).cloned().map(Some))
            }
            _ => Self::Unknown,
        }
    }

    /// Its low bytes, extended with zeros. A sum of four bytes is taken not to wrap.
    pub fn narrowed(&self, bytes: usize) -> Self {
        let most = match bytes {
            8.. => return if matches!(self, Self::Low(..)) { Self::Unknown } else { self.clone() },
            _ => (1 << (8 * bytes)) - 1,
        };
        let fits = |form: &Form| match bytes {
            4 => form.most <= most || form.stride > 1 || !form.terms.is_empty(),
            _ => form.terms.is_empty() && 0 <= form.least && form.most <= most,
        };
        match self {
            Self::Low(known, form) if bytes <= *known && fits(form) => form.clone().into(),
            Self::Among(forms) if forms.iter().all(fits) => self.clone(),
            // Its low bits stay zero.
            Self::Among(forms) if forms.iter().all(|form| form.terms.is_empty()) => {
                let bits = forms.iter().fold(1 << 7, |all, form| all | form.least | form.stride);
                let stride = 1 << bits.trailing_zeros();
                Form { stride, ..Form::number(0, most + 1 - stride) }.into()
            }
            _ => Form::number(0, most).into(),
        }
    }
}
