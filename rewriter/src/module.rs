//! Rewrites one ELF file.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use tacit_profile::Module as Trained;

use crate::code::{Graph, Liveness, discover};
use crate::elf::{self, Additions, Image, Layout, Linkage, ProgramSettings, Symbol};
use crate::error::Problem;
use crate::mask::{Knowledge, Options, Policy};
use crate::relocate::{AddressMap, Copy};
use crate::summary::ModuleSummary;
use crate::unwind::Frames;
use crate::{origins, trampolines};

#[derive(Clone, Copy)]
pub enum Role<'a> {
    Program(&'a ProgramSettings),
    Loader,
    Library,
}

#[derive(Clone, Copy)]
pub struct Files<'a> {
    /// The file that training saw, by which tools know the result.
    pub original: &'a [u8],
    /// What is rewritten: the original, or an edited copy with the same code.
    pub input: &'a [u8],
    /// Whether every function that it calls is defined as soon as it is loaded, so that all can be bound then.
    pub has_all_imports: bool,
}

pub struct Rewritten {
    pub bytes: Vec<u8>,
    pub summary: ModuleSummary,
    /// As `Policy::racing_stores`.
    pub racing_stores: usize,
}

/// Refuses what can be seen, before any analysis, not to work.
pub fn check_supported(image: &Image, linkage: &Linkage) -> Result<(), Problem> {
    if [".go.buildinfo", ".gopclntab", ".note.go.buildid"].iter().any(|name| image.section(name).is_some()) {
        return Err(Problem::unsupported(
            "it is written in Go, whose runtime inspects its own code and stacks",
        ));
    }
    // Their callers keep values in registers that the calling convention gives away.
    let is_profiler =
        |symbol: &Symbol| !symbol.is_defined && matches!(symbol.name, b"mcount" | b"__fentry__");
    if linkage.symbols.iter().any(is_profiler) {
        return Err(Problem::unsupported("it was built for gprof; rebuild it without -pg"));
    }
    if linkage.relocates_text() {
        return Err(Problem::unsupported("it has text relocations; rebuild it with -fPIC"));
    }
    Ok(())
}

/// Rewrites a library on its own, without training.
pub fn rewrite_library(data: &[u8], options: Options) -> Result<Vec<u8>, Problem> {
    rewrite(
        Files { original: data, input: data, has_all_imports: true },
        "library",
        Role::Library,
        Knowledge {
            trained: &Trained::default(),
            saw_secrets: true,
            may_start_threads: true,
            copies_follow_source: true,
        },
        options,
    )
    .map(|rewritten| rewritten.bytes)
}

pub fn rewrite(
    files: Files,
    name: &str,
    role: Role,
    knowledge: Knowledge,
    options: Options,
) -> Result<Rewritten, Problem> {
    let image = Image::parse(files.input)?;
    let linkage = Linkage::read(&image);
    check_supported(&image, &linkage)?;
    let frames = Frames::read(&image)?;
    let trained = knowledge.trained;
    let executed = || trained.blocks.keys().copied();
    let graph = Graph::build(&image, &frames, discover(&image, &linkage, &frames, executed()), executed());
    let (liveness, policy) = rayon::join(
        || Liveness::analyse(&graph, matches!(role, Role::Loader)),
        || {
            Policy::decide(
                &image,
                &graph,
                &linkage,
                knowledge,
                options.mask_all,
                matches!(role, Role::Program(_)),
            )
        },
    );
    let described: Vec<_> = frames.frames.iter().map(|frame| frame.range()).collect();
    let copy = Copy::emit(&image, &graph, &liveness, &policy, options, &described);
    if let Some(index) =
        copy.unsupported().filter_map(|address| graph.index_of(address)).find(|&index| policy.runs[index] > 0)
    {
        let instruction = &graph.instructions[index];
        return Err(Problem::unsupported(format!(
            "it runs `{instruction}` at {:#x}, which cannot work under masking",
            instruction.ip()
        )));
    }

    let program = if let Role::Program(settings) = role { Some(settings) } else { None };
    let layout = Layout::new(&image, &linkage, program.is_some(), copy.len as u64)?;
    let map = copy.map(&graph, layout.code);
    let (code, safe_points) = copy.link(&map, &layout);
    let entrances: Vec<_> =
        graph.entrances().map(|(address, block)| (address, map.entrance_offset(block))).collect();
    // The unwinder goes to an original landing pad when it starts from the address that a signal handler is shown.
    let pads: FxHashSet<_> = frames.frames.iter().flat_map(|frame| frame.landing_pads()).collect();
    let entries: Vec<_> = (0..graph.blocks.len())
        .filter(|&block| graph.blocks[block].is_entry || pads.contains(&graph.address_of(block)))
        .map(|block| (graph.address_of(block), layout.code + u64::from(map.entrance_offset(block))))
        .collect();
    let functions = functions(&image, &linkage);
    let additions = Additions {
        name: name.as_bytes(),
        code: &code,
        trampolines: &image
            .code_ranges
            .iter()
            .map(|range| trampolines::fill(range, &entries))
            .collect::<Vec<_>>(),
        entrances: &entrances,
        safe_points: &safe_points,
        origins: &origins::encode(
            &tacit_profile::sha256_hex(files.original),
            copy.origins(&graph),
            copy.len as u64,
        ),
        borrowing: &copy.borrowing().collect::<Vec<_>>(),
        unwind: &frames.translate(&map, layout.unwind)?,
        symbols: &moved_symbols(&functions, &map),
        program,
        bind_now: files.has_all_imports && !matches!(role, Role::Loader),
    };
    let (bytes, binds_now) = elf::write(&image, &linkage, &layout, &additions);
    let mut summary = ModuleSummary::new(name, &graph, &policy, trained, copy.unsupported(), &functions);
    summary.binds_lazily = !binds_now && !matches!(role, Role::Loader);
    Ok(Rewritten { bytes, summary, racing_stores: policy.racing_stores() })
}

/// One symbol for each function that has any, by address. Of aliases, the plainest name wins.
fn functions<'a>(image: &Image<'a>, linkage: &Linkage<'a>) -> BTreeMap<u64, Symbol<'a>> {
    let mut symbols: Vec<_> = linkage.symbols.iter().copied().chain(image.static_symbols()).collect();
    symbols.retain(|symbol| symbol.is_function && symbol.is_defined && !symbol.name.is_empty());
    symbols.sort_by_key(|symbol| {
        std::cmp::Reverse((symbol.name.starts_with(b"_"), symbol.name.len(), symbol.name))
    });
    symbols.into_iter().map(|symbol| (symbol.address, symbol)).collect()
}

fn moved_symbols<'a>(functions: &BTreeMap<u64, Symbol<'a>>, map: &AddressMap) -> Vec<Symbol<'a>> {
    let moved = |symbol: &Symbol<'a>| {
        // Assembly often gives its symbols no size.
        let next = || functions.range(symbol.address..).nth(1).map_or(u64::MAX, |(&address, _)| address);
        let range = map.range(
            symbol.address..if symbol.len == 0 { next() } else { symbol.address.saturating_add(symbol.len) },
        )?;
        Some(Symbol { address: range.start, len: range.end - range.start, ..*symbol })
    };
    functions.values().filter_map(moved).collect()
}
