//! The description of a core: a preset or a TOML file, with single keys overridden.
//! `presets/golden-cove.toml` lists and explains every key.

mod limits;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use serde::Deserialize;
use toml::{Table, Value};

use crate::error::{Error, Result};
use crate::predict::Design;
use crate::sets::Replacement;
use crate::uops::Class;

/// The first is the default, and the base of every core that names no other.
const PRESETS: [(&str, &str); 8] = [
    ("golden-cove", include_str!("../../presets/golden-cove.toml")),
    ("haswell", include_str!("../../presets/haswell.toml")),
    ("poisonivy", include_str!("../../presets/poisonivy.toml")),
    ("zen3", include_str!("../../presets/zen3.toml")),
    ("zen4", include_str!("../../presets/zen4.toml")),
    ("zen5", include_str!("../../presets/zen5.toml")),
    ("intel-haswell", include_str!("../../presets/intel-haswell.toml")),
    ("alder-lake", include_str!("../../presets/alder-lake.toml")),
];
/// The preset that is used when none is named.
pub const DEFAULT_CORE: &str = PRESETS[0].0;
const LONGEST_FILE: u64 = 64 << 10;
const FORMAT_VERSION: i64 = 1;

/// A core and its memory. The fields are the keys and tables of its TOML file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// For statistics.
    #[serde(skip)]
    pub name: String,
    /// The clock rate.
    pub gigahertz: f64,
    /// Fetch and decode.
    pub front_end: FrontEnd,
    /// Branch prediction.
    pub predictor: Predictor,
    /// Rename, issue and commit.
    pub back_end: BackEnd,
    /// The first-level instruction cache.
    pub l1i: Cache,
    /// The first-level data cache.
    pub l1d: Cache,
    /// The second-level cache.
    pub l2: Cache,
    /// The last-level cache; a size of zero means none.
    pub l3: Cache,
    /// Address translation.
    pub tlb: Tlb,
    /// The prefetchers.
    pub prefetch: Prefetch,
    /// Main memory.
    pub dram: Dram,
    /// The engine that encrypts and verifies memory.
    pub secure_memory: SecureMemory,
    /// The unit that replays branch traces.
    pub branch_trace: BranchTrace,
    /// The hardware for secure jumps.
    pub dual_path: crate::defenses::dual_path::Settings,
    /// The hardware for non-transient memory.
    pub non_transient: NonTransient,
    /// The timing of each class of micro-operation.
    pub operations: BTreeMap<Class, Timing>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NonTransient {
    pub cache_bits: bool,
    pub dummy_values: bool,
    pub kernel_entry_cycles: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FrontEnd {
    pub fetch_width: u32,
    pub decode_width: u32,
    pub decode_bytes: u32,
    pub simple_decoders: bool,
    pub length_prefix_penalty: u32,
    pub decoded_blocks: u32,
    pub misprediction_penalty: u32,
    pub taken_branch_delay: u32,
    pub call_delay: u32,
    pub target_miss_penalty: u32,
    pub fusion: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Predictor {
    pub design: Design,
    pub base_entries: u32,
    pub tagged_entries: u32,
    pub longest_history: u32,
    pub loop_entries: u32,
    pub target_entries: u32,
    pub indirect_entries: u32,
    pub return_stack: u32,
    pub dependence_entries: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BranchTrace {
    pub entries: u32,
    pub spt_untaints_per_cycle: u32,
    pub spt_futuristic: bool,
    pub spt_shadow_l1: bool,
    pub context_switch_cycles: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackEnd {
    pub rename_width: u32,
    pub issue_width: u32,
    pub commit_width: u32,
    pub reorder_buffer: u32,
    pub issue_queue: u32,
    pub vector_issue_queue: u32,
    pub load_queue: u32,
    pub store_queue: u32,
    pub integer_registers: u32,
    pub vector_registers: u32,
    pub move_elimination: bool,
    pub store_bypass: bool,
    pub early_port_choice: bool,
    pub stores_take_slots: bool,
    pub forwarding_latency: u32,
    pub stack_forwarding_latency: u32,
    pub failed_forwarding_latency: u32,
    pub renames_memory: bool,
    pub indexed_load_delay: u32,
    pub scaled_load_delay: u32,
    pub vector_load_delay: u32,
    pub wide_divide_delay: u32,
    pub quotient_delay: u32,
    pub wide_quotient_delay: u32,
    pub stores_per_cycle: u32,
    pub serializing_latency: u32,
    pub system_call_latency: u32,
    pub context_switch_latency: u32,
    pub time_slice_cycles: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    pub kilobytes: u32,
    pub ways: u32,
    pub latency: u32,
    pub mshrs: u32,
    pub replacement: Replacement,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tlb {
    pub page_kilobytes: u32,
    pub instruction_entries: u32,
    pub data_entries: u32,
    pub shared_entries: u32,
    pub ways: u32,
    pub shared_latency: u32,
    pub walk_latency: u32,
    pub walkers: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prefetch {
    pub instruction_lines: u32,
    pub next_lines: u32,
    pub stride_lines: u32,
    pub stream_lines: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dram {
    pub latency_ns: f64,
    pub open_row_latency_ns: f64,
    pub return_latency: u32,
    pub reorders: bool,
    pub banks: u32,
    pub row_kilobytes: u32,
    pub gigabytes_per_second: f64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecureMemory {
    pub gigabytes: u32,
    pub aes_latency: u32,
    pub hash_latency: u32,
    pub hash_interval: u32,
    pub cache_kilobytes: u32,
    pub cache_ways: u32,
    pub cache_counters_only: bool,
    pub verification_queue: u32,
    pub epoch_cycles: u32,
    pub strict: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timing {
    pub latency: u32,
    pub ports: Vec<u32>,
    #[serde(default = "one")]
    pub busy: u32,
    #[serde(default = "one")]
    pub slots: u32,
}

fn one() -> u32 {
    1
}

impl Config {
    /// `core` is a preset's name or a file's path. Each of `settings` is like `l2.latency=14`.
    pub fn load(core: &str, settings: &[impl AsRef<str>]) -> Result<Self> {
        let text = preset(core).map_or_else(|| read_file(core), |text| Ok(text.into()));
        let config = text.and_then(|text| Self::parse(&text, settings));
        match config {
            Ok(config) => Ok(Self { name: core.into(), ..config }),
            Err(problem) => Err(Error::Config { name: core.into(), problem }),
        }
    }

    /// The text of a preset, to start a file from.
    pub fn preset_text(name: &str) -> Result<&'static str> {
        let problem = || format!("it is not a preset; choose among {}", preset_names());
        preset(name).ok_or_else(|| Error::Config { name: name.into(), problem: problem() })
    }

    fn parse(text: &str, settings: &[impl AsRef<str>]) -> Result<Self, String> {
        let mut table = parse_table(PRESETS[0].1)?;
        apply(&mut table, text)?;
        for setting in settings.iter().map(AsRef::as_ref) {
            // A shell would take the quotes off a word.
            let quoted = |(key, word): (&str, &str)| parse_table(&format!("{key}={:?}", word.trim())).ok();
            let change = parse_table(setting).ok().or_else(|| quoted(setting.split_once('=')?));
            let change = change.filter(|it| !it.is_empty());
            let malformed =
                || format!("cannot understand the setting `{setting}`; write it like l2.latency=14");
            merge(&mut table, change.ok_or_else(malformed)?);
        }
        let one_line = |error: toml::de::Error| error.to_string().trim().replace('\n', " ");
        let config: Self = table.try_into().map_err(one_line)?;
        config.check().map(|()| config)
    }
}

fn preset(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|it| it.0 == name).map(|it| it.1)
}

fn preset_names() -> String {
    PRESETS.map(|it| it.0).join(", ")
}

fn read_file(path: &str) -> Result<String, String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(LONGEST_FILE + 1).read_to_string(&mut text))
        .map_err(|cause| format!("cannot read it: {cause}; give a TOML file or one of {}", preset_names()))?;
    if text.len() as u64 > LONGEST_FILE {
        return Err(format!("the file is longer than {LONGEST_FILE} bytes; give a core's description"));
    }
    Ok(text)
}

fn parse_table(text: &str) -> Result<Table, String> {
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("line {} is not TOML: {}", before.matches('\n').count() + 1, error.message())
    })
}

/// Lays a description over `table`, after the preset that it names as its base.
fn apply(table: &mut Table, text: &str) -> Result<(), String> {
    let mut own = parse_table(text)?;
    if own.remove("version").is_some_and(|it| it.as_integer() != Some(FORMAT_VERSION)) {
        return Err(format!(
            "`version` must be {FORMAT_VERSION}; use the tacit that the file was written for"
        ));
    }
    if let Some(base) = own.remove("base") {
        let base = base.as_str().and_then(preset);
        apply(table, base.ok_or_else(|| format!("`base` must be one of {}", preset_names()))?)?;
    }
    merge(table, own);
    Ok(())
}

fn merge(table: &mut Table, changes: Table) {
    for (key, value) in changes {
        match (table.get_mut(&key), value) {
            (Some(Value::Table(section)), Value::Table(changes)) => merge(section, changes),
            (_, value) => drop(table.insert(key, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const UNCHANGED: &[&str] = &[];

    #[test]
    fn presets_hold_their_papers_values_and_time_every_class() {
        let [cove, haswell, ivy, zen, ..] = PRESETS.map(|it| Config::load(it.0, UNCHANGED).unwrap());
        assert_eq!(
            (cove.back_end.reorder_buffer, cove.back_end.store_queue, cove.l2.latency),
            (512, 114, 20)
        );
        assert_eq!((haswell.back_end.commit_width, haswell.l1i.kilobytes, haswell.l3.kilobytes), (12, 16, 0));
        assert_eq!((ivy.back_end.rename_width, ivy.l3.ways, ivy.operations[&Class::Aes].latency), (4, 8, 7));
        assert_eq!(zen.operations.len(), Class::Microcode as usize + 1);
    }

    #[test]
    fn a_mistake_is_named() {
        for (setting, named) in [
            ("l2.latancy=3", "latancy"),
            ("l4.ways=3", "l4"),
            ("operations.ass.latency=3", "ass"),
            ("l2.ways=-1", "l2.ways"),
            ("l2.ways=\"many\"", "l2.ways"),
            ("l2.ways=3", "l2.ways"),
            ("l2.latency=1", "l2.latency"),
            ("l2.replacement=newest", "fifo"),
            ("gigahertz=nan", "gigahertz"),
            ("back_end.reorder_buffer=0", "back_end.reorder_buffer"),
            ("operations.load.ports=[]", "operations.load.ports"),
            ("operations.alu.ports=[32]", "operations.alu.ports"),
            ("l2.ways", "l2.ways"),
        ] {
            let message = Config::load("zen3", &[setting]).unwrap_err().to_string();
            assert!(message.contains(named) && !message.contains('\n'), "{setting}: {message}");
        }
    }

    #[test]
    fn a_damaged_file_never_panics() {
        let mut random = StdRng::seed_from_u64(1);
        let outcomes = (0..200).map(|_| {
            let mut text = PRESETS[3].1.as_bytes().to_vec();
            let at = random.random_range(0..text.len());
            text[at] = b"09-=[\"\n\xff"[random.random_range(0..8)];
            Config::parse(&String::from_utf8_lossy(&text), UNCHANGED).is_ok()
        });
        assert!((1..200).contains(&outcomes.filter(|&accepted| accepted).count()));
    }
}
