//! The modules as they will finally run, and what training and the user said of their code.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use tacit_elf::origins::Origins;
use tacit_elf::{Image, Symboliser};
use tacit_hints::branch_trace::Place;
use tacit_hints::{CodeDigest, DualPath};
use tacit_profile::Conduct;
use tacit_rewriter::{Draft, Output};

use crate::Error;
use crate::regions::Regions;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Loader,
    /// Most of what it does is for callers that have nothing to do with secrets.
    CLibrary,
    Other,
}

pub struct Module {
    pub name: String,
    pub role: Role,
    pub digest: CodeDigest,
    pub regions: Regions,
    /// Where `--crypto` names a function that starts.
    pub named_entries: BTreeSet<u64>,
    /// The branches that dual-path steers, which need no trace.
    pub secure_jumps: BTreeSet<u64>,
    /// For each name that `--crypto` gives, whether a function here has it.
    has_function: Vec<bool>,
    is_named: bool,
    trained: tacit_profile::Module,
    /// The branches that the wide taint reached, in the original.
    wide_branches: BTreeSet<u64>,
    /// For a masked module, whose code has moved.
    origins: Option<Origins>,
}

impl Module {
    fn new(output: &Output, draft: &Draft, conduct: &Conduct, crypto: &[String]) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read { path: output.source.clone(), cause };
        let bytes = match &output.bytes {
            Some(bytes) => Cow::from(bytes),
            None => fs::read(&output.source).map_err(unreadable)?.into(),
        };
        let read = CodeDigest::of(&bytes).zip(Image::parse_loosely(&bytes).ok());
        let (digest, image) = read.ok_or_else(|| unreadable(std::io::ErrorKind::InvalidData.into()))?;
        let symboliser = LazyCell::new(|| Symboliser::new(&output.source, &image, &[]));
        let entries_of =
            |wanted: &String| symboliser.functions().parts_of(wanted).map(|entry| entry.address).collect();
        let entries_by_name: Vec<Vec<u64>> = crypto.iter().map(entries_of).collect();
        let name = file_name(&output.path);
        let trained = draft.profile().modules.iter().find(|module| module.path == output.source);
        let dual_path = output.hints.get::<DualPath>().ok().flatten();
        Ok(Self {
            secure_jumps: dual_path.iter().flat_map(|it| &it.jumps).map(|jump| jump.address).collect(),
            role: match name.as_str() {
                "ld-linux-x86-64.so.2" => Role::Loader,
                "libc.so.6" => Role::CLibrary,
                _ => Role::Other,
            },
            digest,
            named_entries: entries_by_name.iter().flatten().copied().collect(),
            has_function: entries_by_name.iter().map(|entries| !entries.is_empty()).collect(),
            is_named: crypto.iter().any(|wanted| names_file(wanted, output)),
            trained: trained.cloned().unwrap_or_default(),
            wide_branches: conduct
                .wide_branches
                .iter()
                .filter(|it| it.0 == output.source)
                .map(|it| it.1)
                .collect(),
            origins: Origins::read(&bytes),
            regions: Regions::of(&image),
            name,
        })
    }

    fn original(&self, address: u64) -> Option<u64> {
        self.origins.as_ref().map_or(Some(address), |origins| origins.original(address))
    }

    pub fn is_secret_branch(&self, address: u64) -> bool {
        self.original(address).is_some_and(|site| {
            self.trained.secret_branches.contains_key(&site) || self.wide_branches.contains(&site)
        })
    }

    pub fn moves_secret(&self, address: u64) -> bool {
        let sites = [&self.trained.secret_loads, &self.trained.secret_stores];
        self.original(address).is_some_and(|site| sites.iter().any(|sites| sites.contains_key(&site)))
    }

    /// The final addresses of the original's instructions that are among `sites`.
    fn moved(&self, sites: &tacit_profile::SiteCounts) -> Vec<u64> {
        match &self.origins {
            Some(origins) => {
                origins.pieces().filter(|piece| sites.contains_key(&piece.1)).map(|piece| piece.0).collect()
            }
            None => sites.keys().copied().collect(),
        }
    }

    pub fn secret_branches(&self) -> Vec<u64> {
        self.moved(&self.trained.secret_branches)
    }

    /// The regions in which training saw a secret loaded, stored or branched on.
    pub fn regions_with_secrets(&self) -> impl Iterator<Item = usize> {
        let sites = [&self.trained.secret_loads, &self.trained.secret_stores, &self.trained.secret_branches];
        sites.into_iter().flat_map(|sites| self.moved(sites)).filter_map(|address| self.regions.at(address))
    }

    pub fn named_regions(&self) -> Vec<usize> {
        if self.is_named {
            return (0..self.regions.all.len()).collect();
        }
        self.named_entries.iter().filter_map(|&entry| self.regions.at(entry)).collect()
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// A module goes by its path, its file's name, or that name without `.so` and what follows.
fn names_file(wanted: &str, output: &Output) -> bool {
    let is_or_extends =
        |name: String| name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    [&output.path, &output.source].iter().any(|path| is_or_extends(file_name(path)))
        || fs::canonicalize(wanted).is_ok_and(|path| path == output.source)
}

/// In the order of the draft's outputs, which is also that of the record's modules.
pub struct Catalog {
    pub modules: Vec<Module>,
    /// Whether the user named the crypto code.
    pub is_named: bool,
    /// The program holds a secret that none of its own code uses, so no part of a run stands out.
    pub holds_idle_secret: bool,
}

impl Catalog {
    pub fn new(
        draft: &Draft,
        conduct: &Conduct,
        crypto: &[String],
        has_secrets: bool,
    ) -> Result<Self, Error> {
        let modules = draft.outputs.iter().map(|output| Module::new(output, draft, conduct, crypto));
        let modules: Vec<_> = modules.collect::<Result<_, _>>()?;
        let exists = |&(index, wanted): &(usize, &String)| {
            draft.outputs.iter().any(|output| names_file(wanted, output))
                || modules.iter().any(|module| module.has_function[index])
        };
        let uses_secret =
            |module: &Module| module.role == Role::Other && module.regions_with_secrets().next().is_some();
        let holds_idle_secret = has_secrets && crypto.is_empty() && !modules.iter().any(uses_secret);
        match crypto.iter().enumerate().find(|name| !exists(name)).map(|(_, name)| name) {
            Some(unknown) => Err(Error::UnknownCrypto(unknown.clone())),
            None => Ok(Self { modules, is_named: !crypto.is_empty(), holds_idle_secret }),
        }
    }

    pub fn module_of(&self, place: Place) -> &Module {
        &self.modules[usize::from(place.module)]
    }

    pub fn function_at(&self, place: Place) -> Option<String> {
        let regions = &self.module_of(place).regions;
        regions.all[regions.at(place.offset)?].function.clone()
    }
}
