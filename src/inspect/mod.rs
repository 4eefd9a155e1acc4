//! `tacit inspect`: lists what Tacit has put into a file.

mod branch_traces;
mod non_transient;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tacit_hints::branch_trace::BranchTraces;
use tacit_hints::non_transient::SecretMemory;
use tacit_hints::{ConstantTime, DualPath, Hints, Record};
use tacit_output::{printable, printable_json};
use tacit_rewriter::{Defense, Manifest, Origins};

use crate::output;

const MOST_FILE_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tacit inspect out/signer\n  tacit inspect --traces --format json out/signer"
)]
pub struct InspectArgs {
    /// A program or a library
    file: PathBuf,
    /// The form of the listing
    #[arg(long, default_value = "text")]
    format: Format,
    /// Also list the elements of each branch trace
    #[arg(long)]
    traces: bool,
}

/// What one defence left in the file, in both forms.
struct Section {
    defense: String,
    lines: Vec<String>,
    json: Value,
}

impl Section {
    fn new(defense: &str, lines: Vec<String>, json: impl Serialize) -> Self {
        Self { defense: defense.into(), lines, json: json!(json) }
    }
}

pub fn run(arguments: &InspectArgs) -> Result<()> {
    let path = &arguments.file;
    let metadata = fs::metadata(path)
        .map_err(|cause| anyhow!("cannot read {}: {cause}; check its path", path.display()))?;
    if !metadata.is_file() || metadata.len() > MOST_FILE_BYTES {
        bail!("{} is not a regular file of at most 2 GiB; name a program or a library", path.display());
    }
    let file = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let sections = sections(&file, arguments).map_err(|error| anyhow!("{} {error}", path.display()))?;
    let names: Vec<_> = sections.iter().map(|section| section.defense.clone()).collect();
    let text = if arguments.format == Format::Json {
        let mut listing = Map::from_iter(sections.into_iter().map(|section| (section.defense, section.json)));
        listing.extend([
            ("version".into(), json!(1)),
            ("file".into(), json!(path.to_string_lossy())),
            ("defenses".into(), json!(names)),
        ]);
        printable_json(&serde_json::to_string_pretty(&listing)?) + "\n"
    } else {
        let carried = if names.is_empty() { "no defence".into() } else { names.join(", ") };
        let mut lines = vec![format!("{} carries {carried}.", path.display())];
        for section in sections {
            lines.extend([String::new(), section.defense]);
            lines.extend(section.lines.iter().map(|line| format!("  {line}")));
        }
        lines.iter().map(|line| printable(line) + "\n").collect()
    };
    output::print(&text)
}

fn sections(file: &[u8], arguments: &InspectArgs) -> Result<Vec<Section>, tacit_hints::Error> {
    let hints = Hints::read(file)?;
    let mut sections = Vec::from_iter(Origins::read(file).map(|origins| masking(&origins, &arguments.file)));
    for (kind, version, bytes) in hints.list() {
        sections.extend(match kind {
            BranchTraces::KIND => hints.get()?.map(|record| branch_traces::list(&record, arguments.traces)),
            ConstantTime::KIND => hints.get()?.map(|record| constant_time(&record)),
            DualPath::KIND => hints.get()?.map(|record| dual_path(&record)),
            SecretMemory::KIND => hints.get()?.map(|record| non_transient::list(&record)),
            _ => {
                let line = format!(
                    "A record of {bytes} bytes and version {version}, which this tacit does not know."
                );
                Some(Section::new(kind, vec![line], json!({"version": version, "bytes": bytes})))
            }
        });
    }
    Ok(sections)
}

fn constant_time(record: &ConstantTime) -> Section {
    let lines = record.repaired.iter().map(|address| format!("The instruction at {address:#x} is repaired."));
    Section::new(ConstantTime::KIND, lines.collect(), record)
}

fn dual_path(record: &DualPath) -> Section {
    let mut lines = vec![format!("{} sJMP and {} eosJMP.", record.jumps.len(), record.ends.len())];
    let branches = record.jumps.iter().filter(|jump| jump.original != 0);
    lines.extend(
        branches.map(|jump| format!("{:#x} stands for the branch at {:#x}.", jump.address, jump.original)),
    );
    Section::new(DualPath::KIND, lines, record)
}

/// The options are in the manifest, which lies beside a program and above a library.
fn masking(origins: &Origins, path: &Path) -> Section {
    let path = fs::canonicalize(path).unwrap_or_default();
    let manifest = path.ancestors().skip(1).take(2).find_map(|folder| Manifest::load(folder).ok());
    let options = manifest.filter(|it| it.has_source(origins.source_sha256())).map(|it| json!(it.options));
    let (original, pieces) = (origins.source_sha256(), origins.pieces().count());
    let mut lines = vec![format!("Rewritten in {pieces} pieces, from the file with SHA-256 {original}.")];
    lines.extend(
        options.iter().filter_map(Value::as_object).flatten().map(|(name, value)| format!("{name}: {value}")),
    );
    Section::new(
        Defense::Mask.name(),
        lines,
        json!({"source_sha256": original, "pieces": pieces, "options": options}),
    )
}
